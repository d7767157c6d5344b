"""Do ordinary models pass the tests of being tied, and the gradient check?

python benchmarks/false_alarms.py IMAGES MODEL DATA [EXPLAINER...]

MODEL is undefended, defended or any --model. Neither test depends on the attacks, so they are cut to one step.
"""

import sys

import common

import heatproof as hp

count, name, data, *explainers = sys.argv[1:]
model = common.resnet20(name) if name in common.CHECKPOINTS else hp.load(name)
for explainer in explainers or ["gradcam"]:
    found = hp.audit(model, data, goals="po", steps=1, queries=20, limit=int(count), explainer=explainer).results
    tests = {name: found.clean[name] for name in ("shared_share", "faithfulness_gain", "randomised_pcc", "untied_rate")}
    print(name, explainer, count, f"tied: {found.verdict.answers['tied'].holds}", sep=" | ")
    print("  ", *(f"{test} {value:.2f}" for test, value in tests.items()), found.checks[0].message, flush=True)
