"""Holding heatproof's input to a model against what the model's library would feed it."""

from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor

from heatproof.data.library_transforms import LibraryTransform, Normalisation, as_picture
from heatproof.data.preprocessing import Preprocessing
from heatproof.errors import InputError


def checked_preprocessing(
    transform: LibraryTransform, normalisation: Normalisation, whole: Callable[[Image.Image], Tensor]
) -> Preprocessing:
    """`whole` is the library's transform. The result has no size if that gives each picture its own."""
    noise = torch.randint(256, (transform.channels, 75, 106), generator=torch.Generator().manual_seed(0)) / 255
    wanted, upright = whole(as_picture(noise)), whole(as_picture(noise.mT.contiguous()))
    size = (wanted.shape[1], wanted.shape[2]) if wanted.shape == upright.shape else None
    preprocessing = Preprocessing(size, channels=transform.channels, bgr=normalisation.bgr, transform=transform)
    if size:
        gap = (preprocessing.apply(noise[None])[0] - normalisation.undo(wanted)).abs().max() * 255
        if not gap <= 1:
            raise InputError(
                f"its preprocessing ({transform.describe()}) does more than resize, crop and normalise: heatproof's "
                f"input would be {gap:.0f} grey levels off. Put those steps in a module of your own"
            )
    return preprocessing
