"""The results of a training."""

from heatproof.results.record import Part, Results


class TrainResults(Results):
    kind: str = "train"
    epochs: list[dict[str, float | None]]
    """Each epoch's mean loss terms and validation accuracy."""
    validation: Part = Part()
    test: Part | None = None
    """The accuracy on the data's own test split, if it has one."""
