"""The copy of a victim that is linear in its pixels, whose signed gradient is its weights (Milli et al. 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.extraction.adversary import TransferSet
from heatproof.extraction.copies import GALLERY_IMAGES, Fitted, held_out_rows
from heatproof.extraction.trainer import Trainer, answer_loss

FREEDOMS = ((), ("grey",), ("grey", "biases"), ("grey", "biases", "scales"))
"""What the maps may leave unsaid, simplest first: the grey level that the victim subtracts, and each class's own."""
PRIOR, FIRST_SHARPNESS, UNSEEN = 1e-5, 10.0, -1e4


def linear(test_images: Tensor, transfer: TransferSet, trainer: Trainer) -> Fitted:
    held_out, solve = held_out_rows(transfer), _from_answers if transfer.attributions is None else _from_gradients
    weights, biases = solve(transfer.each(lambda part: part[~held_out]), trainer.classes)
    right = (F.linear(transfer.images.flatten(1), weights, biases).argmax(1) == transfer.labels).float()
    weights, biases = solve(transfer, trainer.classes)
    predictions = F.linear(test_images.flatten(1), weights, biases).argmax(1)
    maps = weights.view(-1, *test_images.shape[1:]).sum(1)
    return Fitted(
        predictions,
        maps[predictions[:GALLERY_IMAGES]],
        right.where(held_out, torch.nan),
        F.adaptive_avg_pool2d(maps, 8)[transfer.labels],
    )


def _from_answers(transfer: TransferSet, classes: int) -> tuple[Tensor, Tensor]:
    """Ridge regression, in its dual form."""
    pixels = transfer.images.flatten(1)
    targets = F.one_hot(transfer.labels, classes).float() if transfer.scores is None else transfer.scores
    centred = pixels - pixels.mean(0)
    kernel = centred @ centred.T
    ridge = (kernel.diagonal().mean() + 1e-6) * torch.eye(len(kernel))
    weights = torch.linalg.solve(kernel + ridge, targets - targets.mean(0)).T @ centred
    return weights, targets.mean(0) - weights @ pixels.mean(0)


def _from_gradients(transfer: TransferSet, classes: int) -> tuple[Tensor, Tensor]:
    """The squared distance between gradients is least at each class's mean map. The answers then give the rest."""
    assert transfer.attributions is not None
    served, members = transfer.attributions, F.one_hot(transfer.labels, classes).float()
    served = served if served.shape == transfer.images.shape else served.sum(1, keepdim=True).expand_as(transfer.images)
    weights = members.T @ served.flatten(1) / members.sum(0).clamp_min(1)[:, None]
    pixels = transfer.images.flatten(1)
    weights = weights / (pixels @ weights.T).std(0).mean().clamp_min(1e-30)
    unseen = UNSEEN * (members.sum(0) == 0)

    def misfit(found: tuple[Tensor, Tensor]) -> int:
        return int((F.linear(pixels, *found).argmax(1) != transfer.labels).sum())

    # Scores pin every unknown down, whereas labels leave room, in which the simplest account is the likeliest.
    accounts = FREEDOMS if transfer.scores is None else FREEDOMS[-1:]
    return min((_completed(weights, unseen, transfer, free) for free in accounts), key=misfit)


def _completed(weights: Tensor, unseen: Tensor, transfer: TransferSet, free: tuple[str, ...]) -> tuple[Tensor, Tensor]:
    sizes = {"sharpness": 1, "grey": 1, "biases": len(weights), "scales": len(weights)}
    unknown = {name: torch.zeros(size, requires_grad=name in ("sharpness", *free)) for name, size in sizes.items()}
    products, totals = transfer.images.flatten(1) @ weights.T, weights.sum(1)
    optimiser = torch.optim.LBFGS(unknown.values(), max_iter=60, line_search_fn="strong_wolfe")

    def scales_and_biases() -> tuple[Tensor, Tensor]:
        scales = 1 + unknown["scales"]
        return scales, unknown["biases"] - unknown["grey"] * totals * scales

    def loss() -> Tensor:
        optimiser.zero_grad()
        scales, biases = scales_and_biases()
        logits = (products * scales + biases) * FIRST_SHARPNESS * unknown["sharpness"].clamp(-8, 8).exp()
        total = answer_loss(logits, transfer) + PRIOR * torch.cat(list(unknown.values())).square().sum()
        total.backward()
        return total

    optimiser.step(loss)
    scales, biases = (part.detach() for part in scales_and_biases())
    return weights * scales[:, None], biases + unseen
