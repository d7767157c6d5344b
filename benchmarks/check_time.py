"""The share of an audit's CPU time that goes to the checks and the tests of being tied.

python benchmarks/check_time.py audit [the command's options]
"""

import atexit
import time
from collections import Counter

from heatproof.auditing import record, run, shard
from heatproof.cli.main import main
from heatproof.systems.gradient_check import GradientCheck

PARTS = {
    "audit": [(run.AuditRun, "__call__")],
    "tied": [(shard, "tied_columns")],
    "further attacks": [(shard.Plan, "_attack_misclassified"), (shard.Plan, "_attack_without_shared")],
    "checks": [(GradientCheck, "prediction_error"), (GradientCheck, "map_error"), (record, "result_checks")],
}
seconds = Counter()


def timed(part, function):
    def call(*arguments):
        started = time.process_time()
        try:
            return function(*arguments)
        finally:
            seconds[part] += time.process_time() - started

    return call


for part, places in PARTS.items():
    for owner, name in places:
        setattr(owner, name, timed(part, getattr(owner, name)))
atexit.register(
    lambda: print(*(f"{part} {each:.1f} s, {each / seconds['audit']:.1%}" for part, each in seconds.items()))
)
main()
