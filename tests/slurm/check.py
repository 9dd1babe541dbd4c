"""Run the manual's Slurm script on a real cluster: python tests/slurm/check.py FOLDER

With two CPU ranks on one node and a time limit of a minute, the job must requeue itself and end on the weights of
a run that nothing interrupted. `one-node.sh` sets up such a cluster. It takes about five minutes.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import write_folder

import fastssl

MANUAL = Path(__file__).parents[2] / "docs/imagenet.md"
RESOURCES = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1"]
RUN = "tiny model=test_vit batch_size=6 labels_per_class=2 device=cpu --steps " + os.environ.get("STEPS", "1200")


def run_job(name, *options):
    """Returns what the job printed."""
    (script,) = re.findall(r"```bash\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.S)
    script = script.replace(" --gpus-per-node=8", "").replace("train imagenet", f"train {RUN}")
    Path(f"{name}.sh").write_text(script.replace("runs/imagenet", name))
    command = ["sbatch", "--parsable", f"--output={name}.log", *RESOURCES, *options, f"{name}.sh"]
    job = subprocess.check_output(command, text=True).strip()
    while state := subprocess.check_output(["squeue", "-h", "-j", job, "-o", "%r"], text=True).strip():
        if state == "BeginTime":  # Slurm holds a requeued job for two minutes
            subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], check=False)
        time.sleep(2)
    return Path(f"{name}.log").read_text()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    fastssl.pack(write_folder(Path("images"), {"train": 60, "val": 9}), "imagenet.packed")
    run_job("whole", "--time=30")
    printed = run_job("cut", "--time=1", "--signal=B:USR1@10")
    stops = re.findall(r"Stopped and saved at step ([\d,]+)", printed)
    assert stops, "the run ended within the time limit: set STEPS higher"
    assert Path("cut/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    print(f"Requeued at step {' and '.join(stops)}, and ended on the same weights.")
