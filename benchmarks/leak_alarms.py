"""How often a small leak run finds Grad-CAM's leak to a copy from nothing, and how often noise maps raise an alarm.

python benchmarks/leak_alarms.py runs/alarms 0 10
"""

import argparse
from pathlib import Path

import victims
from common import FOLDER, print_row

import heatproof as hp
from heatproof.speedups.allocator import keep_freed_memory

SMALL = {"queries": 750, "epochs": 15, "seeds": 1, "backbone": "none", "budgets": "none", "serve": "none"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the copies, so that the run resumes")
    parser.add_argument("first", type=int, help="seed")
    parser.add_argument("count", type=int, help="of seeds")
    given = parser.parse_args()
    alarms = {"gradcam": 0, "noise": 0}
    print_row("Seed", "Maps", "Agreement", "Gain", "From", "To", "Verdict")
    for seed in range(given.first, given.first + given.count):
        for name, victim in zip(alarms, (victims.MODEL, victims.noise)):
            kept = given.folder / str(seed)  # both victims give the same labels, and so share the copy without maps
            results = hp.leak(victim, FOLDER / "cifar10-test.npz", answers=kept, seed=seed, **SMALL).results
            leak, level = results.leak, results.verdict.level
            alarms[name] += level == "leak"
            print_row(seed, name, leak.agreement, leak.gain, *leak.interval, level)
    print(f"Of {given.count} seeds, a leak was reported for {alarms}.")


if __name__ == "__main__":
    keep_freed_memory()
    main()
