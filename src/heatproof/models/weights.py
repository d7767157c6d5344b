"""Matching a checkpoint's tensors to a module's, and loading them."""

import re
from collections import Counter
from collections.abc import Collection

import torch
from torch import nn

from heatproof.errors import InputError, listing
from heatproof.models.checkpoints import AVERAGED, Checkpoint, StateDict, note_averaged
from heatproof.models.from_transformers import converted, is_transformers_model

BOOKKEEPING = re.compile(r"criteri|loss|metric|(^|_)(acc|accuracy|f1|auroc|auc)($|_)|(class|pos)_weight|n_averaged")
"""Matches the parts of a training wrapper that take no part in a prediction."""


def load_weights(module: nn.Module, checkpoint: Checkpoint) -> None:
    wanted = module.state_dict()
    weights, averaged = _matched(checkpoint.weights, wanted)
    if weights.keys() != wanted.keys() and is_transformers_model(module):
        weights = converted(module, {checkpoint.portable_names.get(k, k): v for k, v in weights.items()})
    derived = dict(module.named_buffers(remove_duplicate=False))  # other versions of a library store these
    faults = {
        "missing": [name for name in wanted if name not in weights and not name.endswith("num_batches_tracked")],
        "unexpected": [name for name in weights if name not in wanted and name not in derived],
        "misshapen": [
            f"{name} {tuple(tensor.shape)}, not {tuple(wanted[name].shape)}"
            for name, tensor in weights.items()
            if name in wanted and tensor.shape != wanted[name].shape
        ],
    }
    if found := [f"{fault} keys: {listing(names)}" for fault, names in faults.items() if names]:
        raise InputError(
            f"The weights in {checkpoint.path} do not fit this architecture. It has {'; '.join(found)}. "
            "If you changed the network, build it in a function and use --model file.py:function."
        )
    if any(t.dtype in (torch.float16, torch.bfloat16) and t.dtype != weights[k].dtype for k, t in wanted.items()):
        module.float()  # or the weights would be rounded
    # The module's own table carries the version numbers that some layers ask for.
    wanted.update({name: weights[name] for name in wanted if name in weights})
    module.load_state_dict(wanted)
    if averaged:
        note_averaged(checkpoint.path, averaged)


def likely_class_count(weights: StateDict) -> int | None:
    """A guess from the names, which saves building the model twice when it is right."""
    matrices = [name for name, tensor in weights.items() if tensor.ndim >= 2]
    heads = [name for name in matrices if re.search(r"(^|\.)(fc|linear|classifier|heads?)\.(\w+\.)?weight$", name)]
    return len(weights[(heads or matrices)[-1]]) if matrices else None


def class_count(module: nn.Module, built_for: int, weights: StateDict) -> int:
    """The checkpoint's number of classes: its length of the last tensor that has another length in the module."""
    wanted = module.state_dict()
    weights = _matched(weights, wanted)[0]
    counts = [
        len(weights[name])
        for name, tensor in wanted.items()
        if name in weights and tensor.shape[:1] == (built_for,) and weights[name].shape[:1] not in ((), (built_for,))
    ]
    return counts[-1] if counts else built_for


def _matched(weights: StateDict, wanted: Collection[str]) -> tuple[StateDict, str | None]:
    """The weights under the module's names where they have one, and their prefix if they are a moving average."""
    if weights.keys() == set(wanted):
        return weights, None
    names = {_bare(name): name for name in wanted}
    weights = {_plain(name): tensor for name, tensor in weights.items()}
    votes = Counter(
        name[:cut]
        for name in weights
        for cut in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        if name[cut:] in names
    )
    most = max(votes.values(), default=0)
    copies = [prefix for prefix, count in votes.items() if count == most] or [""]
    averaged = next((prefix for prefix in copies if AVERAGED.search(prefix)), None) if len(copies) == 2 else None
    prefix = averaged or copies[0]
    passed_over = {copy + name for copy in copies if averaged and copy != averaged for name in names}
    matched = {}
    for name, tensor in weights.items():
        inner = name.removeprefix(prefix)
        if name.startswith(prefix) and inner in names:
            matched[names[inner]] = tensor
        elif name not in passed_over and not (BOOKKEEPING.search(inner.split(".")[0]) or name.endswith("n_averaged")):
            # Anything else may be a second head or a normalisation, so it stays and is refused.
            matched[inner if name.startswith(prefix) else f"{name} (outside {prefix})"] = tensor
    return matched, averaged


def _plain(name: str) -> str:
    """Without torch.compile's mark, and without the dots that torchvision's DenseNet files have in layer names."""
    return re.sub(r"(denselayer\d+\.(?:norm|conv))\.(\d)", r"\1\2", name.replace("_orig_mod.", ""))


def _bare(name: str) -> str:
    """A module's name for a tensor, without what DataParallel and Lightning put in front."""
    return re.sub(r"^(module\.|model\.)+", "", _plain(name))
