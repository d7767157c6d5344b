"""`auto` beside `paper` on the images that the model classifies correctly.

python benchmarks/recipes.py undefended|defended [IMAGES]
"""

import sys

from common import cifar10, print_row, resnet20

import heatproof as hp
from heatproof.attacks.goals import GOALS


def main(checkpoint, count="128"):
    model = resnet20(checkpoint)
    images, labels = cifar10(int(count))
    correct = model(images).argmax(1) == labels
    runs = [hp.audit(model, images[correct], labels[correct], recipe=name).samples for name in ("paper", "auto")]
    print(f"{int(correct.sum())} images")
    print_row("Goal", "Prediction as wanted: paper", "auto", "For or Vul: paper", "auto", "Where both met it", "auto")
    for name, goal in GOALS.items():
        rows = [run[run["goal"] == name].set_index("row") for run in runs]
        figure = "forgeability" if goal.explanation == "match" else "vulnerability"
        # The map is freer where the prediction was left as it should not be, so like is compared with like too.
        both = rows[0]["prediction_as_wanted"] & rows[1]["prediction_as_wanted"]
        met = [float(each["prediction_as_wanted"].mean()) for each in rows]
        print_row(name, *met, *(float(each[figure][at].mean()) for at in (slice(None), both) for each in rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
