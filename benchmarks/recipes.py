"""Default `auto` beside `paper`, on the test images that the model classifies correctly.

python benchmarks/recipes.py undefended|defended [IMAGES [TRIALS]]

With TRIALS, `paper`'s η and γ are first searched for each goal, on correctly classified training images.
"""

import sys

from common import cifar10, print_row, resnet20

import heatproof as hp
from heatproof.attacks.goals import GOALS
from heatproof.data.sources import open_data
from heatproof.runtime.devices import pick_device
from heatproof.studies.searches import search_attack

SEARCH_IMAGES = 16


def correctly_classified(model, count, split):
    images, labels = cifar10(count, split)
    correct = model(images.to(model.device)).argmax(1).cpu() == labels
    return open_data(images[correct], labels[correct])


def main(checkpoint, count="128", trials="0"):
    model = resnet20(checkpoint).to(pick_device("auto"))
    test = correctly_classified(model, int(count), "test")
    validation = correctly_classified(model, 4 * SEARCH_IMAGES, "train").sample(SEARCH_IMAGES, 0)
    ours = hp.audit(model, test).samples
    print(f"{len(test)} images")
    print_row("Goal", "η", "γ", "Prediction met: paper", "auto", "For or Vul: paper", "auto", "Where both met", "auto")
    for name, goal in GOALS.items():
        chosen = {"step_size": goal.paper_step, "gamma": goal.paper_gamma}
        if int(trials) and name != "po":
            chosen = search_attack(model, validation, name, int(trials), 0, recipe="paper").chosen
        theirs = hp.audit(model, test, goals=name, recipe="paper", **chosen).samples
        rows = [run[run["goal"] == name].set_index("row") for run in (theirs, ours)]
        figure = "forgeability" if goal.explanation == "match" else "vulnerability"
        # The map is freer where the prediction was left as it should not be, so like is compared with like too.
        both = rows[0]["prediction_as_wanted"] & rows[1]["prediction_as_wanted"]
        met = [float(each["prediction_as_wanted"].mean()) for each in rows]
        maps = [float(each[figure][at].mean()) for at in (slice(None), both) for each in rows]
        print_row(name, *chosen.values(), *met, *maps)


if __name__ == "__main__":
    main(*sys.argv[1:])
