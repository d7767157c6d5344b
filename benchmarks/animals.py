"""Make a small two-class set from imagenet-500: animals against everything else, 300 to train on and 200 to test.

python benchmarks/animals.py imagenet-500 animals
"""

import random
import shutil
import sys
from pathlib import Path

FIRST_NON_ANIMAL = "n02666196"  # ImageNet lists its animals first

if __name__ == "__main__":
    source, out = map(Path, sys.argv[1:])
    photos = sorted(source.glob("n*/*.jpg"))
    random.Random(0).shuffle(photos)
    for index, photo in enumerate(photos):
        synset = photo.parent.name
        folder = out / ("train" if index < 300 else "val") / ("animal" if synset < FIRST_NON_ANIMAL else "other")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, folder / f"{synset}.jpg")
