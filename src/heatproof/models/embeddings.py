"""Telling logits from the embeddings that backbones return."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from heatproof.errors import InputError, listing
from heatproof.models.tracing import Node

NARROWEST = 64
"""A narrower output that was normalised last is taken for logits, which some heads do normalise."""
_PROJECTIONS = {384, 512, 640, 768, 1024, 1152, 1280}
"""The widths of timm's CLIP-like projections, which it builds as heads. None of its classifiers has such a width."""


def refusal(evidence: str) -> InputError:
    return InputError(
        f"The model returns an embedding, not logits: {evidence}. Give it a head for your classes and train that "
        "(`heatproof train`), or wrap it in a module that returns one logit for each class."
    )


def declared_backbones(module: nn.Module) -> dict[nn.Module, str]:
    """The timm models in `module` that have no classifier, each with the evidence."""
    found = {}
    for part in module.modules():
        if isinstance(config := vars(part).get("pretrained_cfg"), dict):
            width = getattr(part, "num_classes", None)
            if width == 0:
                found[part] = "it was built with num_classes=0"
            elif width == config.get("num_classes") and width in _PROJECTIONS and _is_contrastive(config):
                found[part] = f"its {width} outputs are an image-text projection"
    return found


def logits_among(outputs: Sequence[Tensor], nodes: Sequence[Node | None], classes: int | None) -> int:
    """Which of the tensors that a module returned holds its logits."""
    widths = {spot: output.numel() for spot, output in enumerate(outputs)}  # for one image
    traced = {spot: node for spot, node in enumerate(nodes) if node}

    def feeds_a_head(spot: int) -> bool:
        return any(traced[spot].feeds(head) and head is not traced[spot] for n in traced.values() for head in _heads(n))

    spots = list(widths)
    for is_likely in (
        lambda spot: outputs[spot].shape[2:].numel() == 1,
        lambda spot: spot in traced,
        lambda spot: widths[spot] == classes,
        lambda spot: spot in traced and not feeds_a_head(spot),
        lambda spot: spot in traced and any(_heads(traced[spot])),
        lambda spot: not torch.isclose(outputs[spot].float().norm(), torch.tensor(1.0), atol=1e-5),
    ):
        spots = list(filter(is_likely, spots)) or spots
    if len({widths[spot] for spot in spots}) > 1:
        raise InputError(
            f"The model returns several tensors that could be its logits, of widths {listing(widths[s] for s in spots)}"
            ". Name its classes (`classes`), or wrap it in a module that returns the logits alone."
        )
    return spots[0]


def last_steps(end: Node, until: str | None = None) -> Iterator[Node]:
    """Back from an output to the linear layers or the pooling that it came from, or to the operator `until`."""
    waiting, seen = [end], set()
    while waiting:
        if (node := waiting.pop()) not in seen and not node.placed:
            seen.add(node)
            yield node
            waiting += () if node.kind in ("multiply", "resample") or node.operator == until else node.parents


def _heads(end: Node) -> Iterator[Node]:
    return (node for node in last_steps(end) if node.kind == "multiply" or node.operator == "convolution")


def _is_contrastive(config: dict) -> bool:
    name = f"{config.get('architecture')}.{config.get('tag')}"
    return "clip" in name or "pe_core" in name
