"""Following the pixels' positions through one pass, operator by operator.

This is exact whatever the weights are. Gradients could not tell as much: a late layer answers to every pixel a little.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from heatproof.models import positions as at

_NAMED = {
    "keep": "_to_copy clone detach alias lift_fresh _softmax _safe_softmax _log_softmax native_dropout hardswish "
    "hardsigmoid hardtanh leaky_relu elu celu gelu silu mish softplus _prelu_kernel log_sigmoid_forward threshold "
    "rrelu_with_noise masked_fill floor_divide fake_quantize_per_tensor_affine_cachemask",
    "reshape": "view _unsafe_view _reshape_alias squeeze unsqueeze",
    "move": "transpose t rot90 repeat index index_select gather im2col pixel_shuffle pixel_unshuffle channel_shuffle",
    "turn": "roll flip",
    "reduce": "mean sum nansum amax amin max min median var std var_mean std_mean linalg_vector_norm logsumexp prod",
    "multiply": "mm bmm addmm baddbmm",
    "blank": "zeros_like ones_like empty_like full_like rand_like randn_like new_zeros new_ones new_empty new_full",
    "join": "cat stack",
    "resample": "convolution _convolution",
    "fold": "col2im",
    "copy": "copy",
    "restride": "as_strided",
}
_KINDS = {name: kind for kind, names in _NAMED.items() for name in names.split()}
_KINDS_BY_PART = {
    "scaled_dot_product": "attend",
    "_pad": "pad",
    "_pool": "resample",
    "upsample": "resample",
    "_norm": "keep",
}


@dataclass(eq=False)
class Node:
    """A tensor that depends on the image."""

    tensor: Tensor
    positions: Tensor | None
    parents: Sequence["Node"]
    operator: str
    kind: str
    bit: int
    lineage: int
    """The bits of this node and of all that it was computed from."""
    lost: str | None = None
    """The operator past which the positions could not be followed."""

    @cached_property
    def placed(self) -> bool:
        """Its numbers answer to more than one place."""
        return self.positions is not None and at.vary(self.positions)

    def feeds(self, other: "Node") -> bool:
        return bool(self.bit & other.lineage)


class Trace(TorchDispatchMode):
    """Notes every tensor that this thread computes from `images`."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.steered = False
        """The pass drew a random number, or read one off the image, so another pass may take another course."""
        self._latest: dict[int, Node] = {}
        self._pixels = self._add(images, at.of_pixels(images.shape), [])

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first operator imports the compiler, which takes seconds

    def node(self, value: object) -> Node | None:
        return self._latest.get(id(value))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name, kind = _classify(func)
        if name == "convolution":
            self._recognise(args[0])
        given = [item for arg in (*args, *kwargs.values()) for item in _listed(arg)]
        parents = [node for item in given if (node := self.node(item))]
        read_off = name == "_local_scalar_dense" and bool(parents) and not isinstance(result, bool)
        self.steered |= read_off or name in ("rand", "randint", "randperm")
        outputs = [item for item in _listed(result) if isinstance(item, Tensor)]
        if not parents or not outputs or kind == "blank":
            return result
        found: Sequence[Tensor | None] = []
        lost = next((node.lost for node in parents if node.lost), None)
        if any(node.positions is not None for node in parents):
            try:
                with torch._C.DisableTorchFunction():
                    found = _listed(self._follow(func, args, kwargs, parents, outputs[0]))
                    found = [None if each is None else each.expand(out.shape) for each, out in zip(found, outputs)]
            except (_Unknown, RuntimeError, IndexError):
                found, lost = [], name if any(node.placed for node in parents) else lost
        for output, positions in zip(outputs, [*found, *[None] * len(outputs)]):
            node = self._add(output, positions, parents, name, kind)
            node.lost = lost if lost and not node.placed else None
            if func._schema.is_mutable and output._base is not None and torch.Tag.inplace_view not in func.tags:
                self._write_through(node, output._base)
        return result

    def _add(
        self, tensor: Tensor, positions: Tensor | None, parents: Sequence[Node], operator: str = "", kind: str = "keep"
    ) -> Node:
        lineage = bit = 1 << len(self.nodes)
        for parent in parents:
            lineage |= parent.lineage
        node = self._latest[id(tensor)] = Node(tensor, positions, parents, operator, kind, bit, lineage)
        self.nodes.append(node)
        return node

    def _positions(self, tensor: Tensor) -> Tensor:
        node = self.node(tensor)
        return at.NOWHERE.expand(tensor.shape) if node is None or node.positions is None else node.positions

    def _follow(self, func: Any, args: Any, kwargs: Any, parents: Sequence[Node], output: Tensor) -> Any:
        name, kind = _classify(func)
        if kind == "keep":
            return _prevailing(parents, output)
        if kind == "copy":
            return self._positions(args[1])
        if kind == "multiply":
            return self._product(args[-2], args[-1])
        named = dict(zip((argument.name for argument in func._schema.arguments), args)) | kwargs
        if kind == "join":
            axis = named.get("dim", 0) % output.ndim
            pieces = [self._positions(piece) for piece in args[0] if piece.numel()]
            return at.joined([piece.unsqueeze(axis) for piece in pieces] if name == "stack" else pieces, axis)
        source = self.node(args[0])
        if source is None or source.positions is None:
            return None
        positions = source.positions
        match kind:
            case "reshape":
                return at.reshaped(positions, output.shape)
            case "turn":
                return func(at.compact(positions) if named.get("dims") else positions, *args[1:], **kwargs)
            case "move" if len(parents) == 1:  # indices that depend on the image differ from pass to pass
                out_of_place = getattr(torch.ops.aten, name) if func._schema.is_mutable else func
                return out_of_place(positions, *map(_on_cpu, args[1:]), **kwargs)
            case "restride":
                laid_out = torch.empty_strided(args[0].shape, args[0].stride(), dtype=positions.dtype, device="cpu")
                return laid_out.copy_(positions).as_strided(*args[1:], **kwargs)
            case "fold":
                return func(positions, *args[1:]) / func(torch.ones_like(positions), *args[1:])
            case "pad":
                return at.padded(positions, args[1])
            case "attend":  # the result for each query belongs where the query does
                return at.merged(positions, [-1])
            case "reduce":
                dim = named.get("dim")
                axes = [axis % positions.ndim for axis in _listed(range(positions.ndim) if dim in (None, []) else dim)]
                positions = at.merged(positions, axes)
                return positions if output.ndim == positions.ndim else positions.squeeze(axes)
            case "resample":
                return _resampled(positions, named, output)
        raise _Unknown

    def _product(self, left: Tensor, right: Tensor) -> Tensor | None:
        """A row is where the left factor's row is, as for queries. Failing that, a column is where the right's is."""
        for factor, axis in ((left, -1), (right, -2)):
            if (node := self.node(factor)) and node.positions is not None:
                positions = at.merged(node.positions, [axis])
                if factor is right or not self.node(right) or _differ_along(positions, -2):
                    return positions
        return None

    def _write_through(self, view: Node, base: Tensor) -> None:
        """A change to a view is a change to the tensor that it shows."""
        before, part = self.node(base), view.tensor
        positions = before.positions if before else None
        if view.positions is not None and (view.kind == "copy" or positions is None):
            positions = torch.empty_strided(base.shape, base.stride(), dtype=view.positions.dtype, device="cpu")
            positions.copy_(self._positions(base))
            offset = part.storage_offset() - base.storage_offset()
            positions.as_strided(part.shape, part.stride(), offset).copy_(view.positions)
        self._add(base, positions, [view, before] if before else [view]).lost = view.lost

    def _recognise(self, tensor: Tensor) -> None:
        """Take up the trail again at a copy of the image that was filtered in NumPy or by a Fourier transform."""
        pixels, node = self._pixels, self.node(tensor)
        if tensor.shape != pixels.tensor.shape or (node and (node.placed or node.lost == "grid_sampler_2d")):
            return
        if torch.stack([each[0].float().mean(0).flatten() for each in (tensor, pixels.tensor)]).corrcoef()[0, 1] > 0.8:
            self._add(tensor, pixels.positions, [node or pixels])


class _Unknown(Exception):
    """No rule says where this operator's results belong."""


@cache
def _classify(func: Any) -> tuple[str, str]:
    name = func.overloadpacket.__name__.removesuffix("_")
    if torch.Tag.pointwise in func.tags or (name in ("max", "min") and "other" in func.__name__):
        return name, "keep"
    by_part = next((kind for part, kind in _KINDS_BY_PART.items() if part in name), "unknown")
    return name, _KINDS.get(name, "move" if func.is_view or "split" in name else by_part)


def _prevailing(operands: Sequence[Node], output: Tensor) -> Tensor | None:
    """The positions of a sum or a product. A grid prevails over its gate, and a shortcut over the branch beside it."""
    if len(operands) == 1:
        return operands[0].positions
    best: Node | None = None
    for other in sorted((node for node in operands if node.placed), key=lambda node: (-node.tensor.numel(), node.bit)):
        if best is None:
            best = other
        elif other.tensor.numel() == best.tensor.numel():
            assert best.positions is not None and other.positions is not None
            if best.feeds(other) or at.agree(best.positions, other.positions):
                continue
            ratio = at.count(other.positions) / max(1, at.count(best.positions))
            if 2 / 3 < ratio < 3 / 2:
                raise _Unknown
            best = other if ratio > 1 else best
    return best.positions if best else None


def _resampled(positions: Tensor, named: dict, output: Tensor) -> Tensor:
    if "weight" in named:
        kernel, positions = named["weight"].shape[2:], at.merged(positions, [1])
    else:
        kernel, positions = named.get("kernel_size", [1]), at.compact(positions)
    for axis in range(2 if "weight" in named else min(2, output.ndim - 2), output.ndim):
        size, dilation, padding = (
            values[(axis - output.ndim) % len(values)]
            for values in (kernel, named.get("dilation", [1]), named.get("padding", [0]))
        )
        positions = at.resampled(positions, axis, output.shape[axis], dilation * (size - 1) - 2 * padding)
    return positions


def _differ_along(positions: Tensor, axis: int) -> bool:
    return positions.shape[axis] > 1 and bool(((positions - at.merged(positions, [axis])).abs() > at.TOLERANCE).any())


def _listed(value: Any) -> Sequence:
    return value if isinstance(value, list | tuple | range) else [value]


def _on_cpu(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_cpu(item) for item in value]
    return value.cpu() if isinstance(value, Tensor) else value
