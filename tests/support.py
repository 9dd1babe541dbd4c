"""Small data, and real processes that start quickly."""

import io
import multiprocessing
import os
import signal
import socket
import sys
import tarfile
import time

import numpy as np
import safetensors.torch
import torch
from PIL import Image

from fastssl.tools.cli import main

CLASSES = ["across", "down", "plain"]
QUICK = {"steps": 12, "batch_size": 6, "unlabeled_ratio": 2, "labels_per_class": 2, "device": "cpu"}

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["fastssl.tools.api.train", "torch._dynamo", "support"])


def stripes(label, random, size=(16, 16)):
    y, x = np.mgrid[: size[1], : size[0]] * 16 // min(size) + random.integers(4)
    pattern = [y % 4 < 2, x % 4 < 2, x < 0][label] * 150 + 40
    return Image.fromarray((pattern[..., None] + random.integers(0, 50, (*pattern.shape, 3))).astype(np.uint8))


def write_folder(root, counts, classes=CLASSES, size=(16, 16), suffix="png", seed=0):
    """`counts` maps each split's folder to its number of images."""
    random = np.random.default_rng(seed)
    for split, count in counts.items():
        for number in range(count):
            label = number % len(classes)
            path = root / split / ("" if split == "unlabeled" else classes[label]) / f"{split}{number}.{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            stripes(label % 3, random, size).save(path)
    return root


def encoded(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))


def contents(data):
    """{path: (split, class name or None)}"""
    splits = {i: split for split in data.manifest["splits"] for i in data.ids(split)}
    names = [*data.classes, None]
    return {path: (splits[i], names[data.labels[i]]) for i, path in enumerate(data.paths())}


def train_words(data, out, recipe="tiny", **settings):
    return ["train", recipe, "--data", data, "--out", out, *(f"{k}={v}" for k, v in (QUICK | settings).items())]


def final_state(run):
    state = safetensors.torch.load_file(max((run / "checkpoints").glob("step-*")))
    return {key: value for key, value in state.items() if key != "seconds" and not key.startswith("meter")}


def assert_same_bits(run, other):
    first, second = final_state(run), final_state(other)
    assert first.keys() == second.keys()
    assert [key for key in first if not torch.equal(first[key], second[key])] == []
    assert (run / "model.safetensors").read_bytes() == (other / "model.safetensors").read_bytes()


def _command(words, environment, log):
    os.environ.update(environment)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup would have it ignored
    torch.set_num_threads(1)
    with open(log, "w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.exit(main(words))


class Job:
    """The command, in one process or as several ranks over gloo. `each` holds each rank's own variables."""

    def __init__(self, words, logs, ranks=1, variables=(), each=None):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.logs, self.processes = [logs / f"log-{port}-{rank}" for rank in range(ranks)], []
        for rank, log in enumerate(self.logs):
            environment = {"FASTSSL_CACHE": os.environ["FASTSSL_CACHE"], "OMP_NUM_THREADS": 1}
            environment.update(variables)
            if ranks > 1:
                environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
                environment |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            environment |= each[rank] if each else {}
            arguments = (list(map(str, words)), {key: str(value) for key, value in environment.items()}, log)
            self.processes.append(_processes.Process(target=_command, args=arguments))
            self.processes[-1].start()

    @property
    def output(self):
        return "".join(log.read_text() for log in self.logs if log.exists())

    def until(self, condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert all(process.is_alive() for process in self.processes) or condition(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.0005)
        return self

    def wait(self):
        """The exit codes; None for a rank that hung."""
        for process in self.processes:
            process.join(240)
        codes = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        return codes

    def succeed(self):
        assert set(self.wait()) == {0}, self.output
        return self.output
