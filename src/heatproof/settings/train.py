"""The options of `train`, and those that `harden` shares."""

from typing import Annotated

from heatproof.settings.base import Count, Positive, WindowSettings, one_of, option


class FitSettings(WindowSettings):
    recipe: Annotated[str, one_of("recipe", "training.train:SCHEDULES")] = option(
        "auto", "auto, or paper for the published settings."
    )
    epochs: Positive | None = option(None, "By default, the recipe's.", le=100_000)
    lr: Positive | None = option(None, "The learning rate. By default, the recipe's.")
    batch_size: Count | None = option(None, "By default, chosen to fit memory.")
    mirror: bool | None = option(None, "Train on mirrored images too. By default, only if they are in colour.")


class TrainSettings(FitSettings):
    from_scratch: bool = option(False, "Start from fresh weights, not from a hub's pretrained ones.")
