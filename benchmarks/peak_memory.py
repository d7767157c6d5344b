"""Peak memory of `heatproof audit` at 1,000 and 10,000 images.

python benchmarks/peak_memory.py
"""

import os
import subprocess
import sys
import tempfile

from common import CHECKPOINTS, FOLDER, MEAN, STD, print_row

MODEL = ["--model", "resnet20", "--weights", FOLDER / CHECKPOINTS["undefended"]]
NORMALISATION = ["--mean", ",".join(map(str, MEAN)), "--std", ",".join(map(str, STD))]


def peak_megabytes(count):
    with tempfile.TemporaryDirectory() as out:
        options = ["--data", FOLDER / "cifar10-test.npz", "--limit", str(count), "--out", f"{out}/run"]
        short = ["--goals", "pp-targeted", "--recipe", "paper", "--steps", "1"]
        command = [sys.executable, "-m", "heatproof", "audit", *MODEL, *NORMALISATION, *options, *short]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return usage.ru_maxrss // 1024


if __name__ == "__main__":
    print_row("Images", "Peak MB")
    for count in (1000, 10_000):
        print_row(count, peak_megabytes(count))
