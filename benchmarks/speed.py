"""Time every feature, beside its peers and the hardware's limit. Run it on an idle machine."""

import argparse

import attack_speed
import features
import peers
import training_speed
from workloads import WORKLOADS

PARTS = ("attack", "step", "training", "peers", "features")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--goals", nargs="+", help="for the attack part")
    parser.add_argument("--images", type=int, help="for the attack part")
    parser.add_argument("--model", default="undefended", help="for the attack part: defended, or any with --data")
    parser.add_argument("--data")
    parser.add_argument("--races", nargs="+", help="some of those in peers.py")
    parser.add_argument("--everything", action="store_true", help="every feature on every workload")
    given = parser.parse_args()
    device, workloads = given.device, [WORKLOADS[name] for name in given.workloads]
    count = given.images or (4096 if device == "cuda" else 96)
    parts = {
        "attack": lambda: attack_speed.to_equal_strength(count, device, given.goals, given.model, given.data),
        "step": lambda: attack_speed.step_rate(device),
        "training": lambda: training_speed.epochs(device),
        "peers": lambda: peers.race(workloads, device, given.races),
        "features": lambda: features.measure(workloads, device, given.everything),
    }
    for part in given.parts:
        parts[part]()
        print()


if __name__ == "__main__":
    main()
