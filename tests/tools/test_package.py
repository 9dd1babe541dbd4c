import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from fastssl.tools.cli import make_parser

ROOT = Path(__file__).parents[2]


def test_the_wheel_holds_the_tree_under_one_import_name(tmp_path):
    def litter(folder, names):
        return [name for name in names if name[0] == "." or (folder == str(ROOT) and name in ("runs", "build"))]

    tree = shutil.copytree(ROOT, tmp_path / "tree", symlinks=True, ignore=litter)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", tree], check=True, capture_output=True)
    (wheel,) = tree.glob("dist/*.whl")
    expected = {
        str(Path("" if top == "fastssl" else "fastssl", path.relative_to(ROOT)))
        for top in ("fastssl", "pipelines", "recipes", "tools")
        for path in (ROOT / top).rglob("*")
        if path.suffix in (".py", ".yaml", ".html", ".typed")
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


def test_help_and_pack_do_not_import_torch():
    code = (
        "import sys, fastssl.tools.cli as cli, fastssl.tools.api.pack; cli.make_parser(); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
    assert all(name in make_parser().format_help() for name in ("demo", "pack", "train", "eval", "predict", "bench"))


def test_the_demo_meets_its_promise(cli, tmp_path):
    printed = cli("demo", "--out", tmp_path).out
    alone, semi = (float(line.split("|")[2].strip(" %")) for line in printed.splitlines() if "%" in line)
    assert semi >= 95 and semi >= alone + 4 and "fastssl train quick" in printed
