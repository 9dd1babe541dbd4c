import os
from contextlib import ExitStack

import pytest
import torch
from support import QUICK, write_folder

import fastssl
from fastssl.tools.assembly.build import build_engine, build_loader, build_step
from fastssl.tools.assembly.setup import set_up
from fastssl.tools.cli import main
from fastssl.training.accelerator import own_accelerator

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side, and compare bits across processes
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["FASTSSL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("images"), {"train": 60, "unlabeled": 20, "test": 31})


@pytest.fixture(scope="session")
def packed(folder, tmp_path_factory):
    return fastssl.pack(folder, tmp_path_factory.mktemp("packed")).folder


@pytest.fixture(scope="session")
def run(packed, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    fastssl.train("tiny", packed, out, **QUICK | {"steps": 80})
    return out


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns what it printed."""

    def call(*words):
        capsys.readouterr()
        code = main(list(map(str, words)))
        printed = capsys.readouterr()
        assert code == 0, printed.err
        return printed

    return call


@pytest.fixture
def refused(capsys):
    """Runs a command that must fail, and returns its last line."""

    def call(*words):
        capsys.readouterr()
        assert main(list(map(str, words))) == 1
        last = capsys.readouterr().err.splitlines()[-1]
        assert last.startswith("fastssl: ")
        return last

    return call


@pytest.fixture
def make(packed):
    """Builds a step, and its batches from step 6 on."""
    with ExitStack() as held:

        def call(**settings):
            setup = set_up("tiny", packed, QUICK | {"precision": "fp32"} | settings)
            engine = build_engine(setup)
            step = build_step(setup, held.enter_context(own_accelerator(setup.machine)), engine)
            return step, list(build_loader(setup, engine)(6, step.method.stage(6)._replace(until=12)))

        yield call
