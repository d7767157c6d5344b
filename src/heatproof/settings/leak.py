"""The options of `leak`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from heatproof.settings.base import Count, InputSettings, Positive, Several, one_of, option

MOST_SEEDS, MOST_EPOCHS, MOST_PASSES = 1000, 100_000, 100_000
DEFAULT_QUERIES, DEFAULT_MAX_SEEDS = 8000, 24
DEFAULT_BACKBONES = ("timm:vit_small_patch14_dinov2.lvd142m", "timm:resnet18.a1_in1k")
"""The first has the better features, and the second a last stage that is cheap to fine-tune."""

Epochs = Annotated[Positive, Field(le=MOST_EPOCHS)]


class LeakSettings(InputSettings):
    queries: Count | None = option(None, f"The adversary's budget. By default up to {DEFAULT_QUERIES:,}.")
    methods: Several[Annotated[str, one_of("method", "extraction.methods:METHODS")]] = option(
        ("joint",), "Some of `heatproof names`, as a,b.", min_length=1
    )
    backbone: Several[str] | None = option(
        None,
        "The public networks that joint starts from, as a,b; or none. For colour pictures, the victim's own ancestor, "
        "DINOv2-S and a ResNet-18.",
        max_length=10,
    )
    unlabelled_images: int | None = option(
        None, "Further images of --data to choose the queries from. By default twice the budget, or 1,000.", ge=0
    )
    explainer: Any = option("gradcam", "What is served: an explainer, or none.")
    explainer_samples: Count | None = option(None, "Passes per map, for explainers that sample.", le=MOST_PASSES)
    scores: bool = option(False, "Serve the scores, not only the label.")
    poison_scores: bool = option(False, "Serve perturbed scores that keep the label.")
    build_maps: Annotated[str, one_of("way to build maps", "extraction.adversary:MAP_BUILDERS")] | None = option(
        None, "Serve only scores; the adversary makes rise or lime maps."
    )
    map_queries: int = option(10, "Queries that each such map costs.", ge=2, le=MOST_PASSES)
    serve: Several[str] | None = option(None, "Settings to compare, as coarse:4,top:0.1,fgsm; or none.", max_length=100)
    budgets: Several[Count] | None = option(
        None, "Smaller budgets for the curve, or none. By default from 16 up.", max_length=100
    )
    evaluation: Any = option(None, "Images to compare on. By default, a fifth of --data.", flag="eval-data")
    eval_images: int = option(2000, "The most images to compare on.", ge=2)
    adversary: Literal["disjoint", "subset", "equal"] = option(
        "disjoint", "Its images against the victim's training set: disjoint, subset or equal."
    )
    seeds: Count = option(3, "How often the leak is measured at first.", le=MOST_SEEDS)
    max_seeds: Count | None = option(
        None,
        f"Add seeds up to this many while undecided. By default {DEFAULT_MAX_SEEDS}, or --seeds if given.",
        le=MOST_SEEDS,
    )
    min_gain: Positive = option(0.02, "The least gain in agreement that matters.", lt=1)
    epochs: Epochs | None = option(None, "By default, each method's own.")
    pretrain_epochs: Several[Epochs] = option(
        (3.0,), "For set, det and let. Several values make a sweep.", min_length=1, max_length=100
    )

    @property
    def seed_limit(self) -> int:
        return max(self.seeds, self.max_seeds or (0 if "seeds" in self.model_fields_set else DEFAULT_MAX_SEEDS))

    @property
    def queries_per_image(self) -> int:
        return self.map_queries if self.build_maps else 1

    @property
    def serves_scores(self) -> bool:
        return self.scores or self.poison_scores or bool(self.build_maps)

    @property
    def serves_maps(self) -> bool:
        return not self.build_maps and self.explainer not in (None, "none")
