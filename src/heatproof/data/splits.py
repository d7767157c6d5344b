"""Which of a data set's folders, or of a list's rows, are for training and which are held out."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from heatproof.errors import InputError, listing

WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "validate", "dev", "eval", "evaluation"),
    "test": ("test", "testing", "holdout", "heldout"),
}
SPLITS = {word: split for split, words in WORDS.items() for word in words}
FALLBACKS = {"train": ("train",), "val": ("val", "test", "train"), "test": ("test", "val", "train")}
PATTERN = re.compile(rf"(?<![a-z])({'|'.join(SPLITS)})(?=set|data|images|[^a-z]|$)")


def split_in(name: str) -> str | None:
    """The split that a name such as `seg_train` or `val2017` mentions."""
    found = PATTERN.search(name.lower())
    return SPLITS[found[1]] if found else None


def find_splits(names: Iterable[str]) -> dict[str, str]:
    """Splits to their names, or nothing if these are not splits.

    A train is also a vehicle. So it takes two names that differ only in the split, or nothing but splits.
    """
    names = sorted(names)
    families: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if split := split_in(name):
            families[PATTERN.sub("", name.lower(), count=1)].setdefault(split, name)
    largest = max((families[rest] for rest in sorted(families)), key=len, default={})
    if len(largest) > 1:
        return largest
    if not all(PATTERN.match(name.lower()) for name in names):
        return {}
    found = {split_in(name) or "": name for name in reversed(names)}
    return found if len(found) > 1 or all(name.lower() in SPLITS for name in names) else {}


def pick_split(splits: Mapping[str, str], wanted: str, source: str) -> str:
    for split in FALLBACKS[wanted]:
        if split in splits:
            return splits[split]
    raise InputError(f"{source} has no training images, only {listing(splits.values())}. Give data that has them.")
