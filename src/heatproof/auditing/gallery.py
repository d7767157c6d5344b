"""The few pictures that an audit keeps for its report."""

import numpy as np
import torch
from torch import Tensor

from heatproof.attacks.base import AttackResult
from heatproof.attacks.criterion import Batch
from heatproof.data.pixels import map_thumbnails, thumbnails
from heatproof.metrics.maps import mse
from heatproof.systems.base import Outputs

GALLERY_IMAGES = 4
Pictures = dict[str, np.ndarray]


def gallery(rows: Tensor, batch: Batch, results: dict[str, AttackResult]) -> Pictures:
    """The first images under every goal, and those that fared worst under whichever goal did most."""
    clean, found = batch.clean, [result.best for result in results.values()]
    pictures = {"target.maps": thumbnails(batch.attacker.target.map[None, None])}
    pictures |= {"clean.rows": rows[:GALLERY_IMAGES].cpu().numpy()}
    for name, outputs in zip(["clean", *results], [clean, *found]):
        pictures |= _shown(name, outputs[:GALLERY_IMAGES])
    harm, goals = torch.stack([_harm(result) for result in results.values()]).max(0)
    worst = harm.argsort(descending=True, stable=True)[:GALLERY_IMAGES]
    about = {"harm": harm[worst], "rows": rows[worst], "goals": goals[worst]}
    pictures |= {f"worst.{name}": values.cpu().numpy() for name, values in about.items()}
    attacked = clean[worst]
    for number, outputs in enumerate(found):
        at = (goals[worst] == number).nonzero()[:, 0]
        attacked = attacked.replaced(at, outputs[worst[at]])
    return pictures | _shown("worst.clean", clean[worst]) | _shown("worst.attacked", attacked)


def merged(first: Pictures, later: Pictures) -> Pictures:
    """The first images stay, so that nobody chose them, and the worst are the worst of both."""
    if not (first and later):
        return first or later
    order = np.argsort(-np.concatenate([first["worst.harm"], later["worst.harm"]]), kind="stable")[:GALLERY_IMAGES]
    worst = [name for name in first if name.startswith("worst.")]
    return first | {name: np.concatenate(_alike(first[name], later[name]))[order] for name in worst}


def _harm(result: AttackResult) -> Tensor:
    """A drawn target behind the same prediction is what a reader is least likely to think possible."""
    clean, goal = result.criterion.batch.clean, result.criterion.goal
    same = result.best.predictions == clean.predictions
    drawn = result.success * (goal.explanation == "match") * (2 - 4 * result.score.distance)
    return mse(result.best.maps, clean.maps) + drawn + result.success * (1 + 0.5 * same)


def _shown(name: str, outputs: Outputs) -> Pictures:
    parts = thumbnails(outputs.images), map_thumbnails(outputs.maps), outputs.predictions.cpu().numpy()
    return dict(zip((f"{name}.images", f"{name}.maps", f"{name}.predictions"), parts))


def _alike(*arrays: np.ndarray) -> list[np.ndarray]:
    """Maps that happen to have no negative value join signed ones on the signed scale."""
    signed = any(each.dtype == np.int8 for each in arrays)
    return [(each // 2).astype(np.int8) if signed and each.dtype == np.uint8 else each for each in arrays]
