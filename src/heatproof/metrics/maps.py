"""Comparisons of N×H×W maps, one value per map."""

import torch
import torch.nn.functional as F
from torch import Tensor

TOP_SHARE = 0.1
MOVED_MSE, MOVED_PCC = 0.084, 0.5


def mse(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).square().mean((-2, -1))


def pcc(a: Tensor, b: Tensor) -> Tensor:
    """Pearson's correlation, and 0 where a map is blank."""
    return (standardised(a) * standardised(b)).sum((-2, -1))


def standardised(maps: Tensor) -> Tensor:
    """With a mean of 0 and a length of 1."""
    return F.normalize((maps - maps.mean((-2, -1), keepdim=True)).flatten(-2), dim=-1, eps=1e-20).view_as(maps)


def ssim(a: Tensor, b: Tensor) -> Tensor:
    """Wang et al. 2004: an 11-pixel Gaussian window of σ = 1.5, at every place where it fits."""
    rows, columns = (_windows(side, a) for side in a.shape[-2:])
    mean_a, mean_b, aa, bb, ab = (rows @ (m @ columns.T) for m in (a, b, a * a, b * b, a * b))
    squares = mean_a**2 + mean_b**2
    luminance = (2 * mean_a * mean_b + 0.01**2) / (squares + 0.01**2)
    structure = (2 * (ab - mean_a * mean_b) + 0.03**2) / (aa + bb - squares + 0.03**2)
    return (luminance * structure).mean((-2, -1))


def has_moved(a: Tensor, b: Tensor) -> Tensor:
    """The MSE alone would miss sparse maps, which differ little even when they are unrelated."""
    return (mse(a, b) > MOVED_MSE) | (pcc(a, b) < MOVED_PCC)


def top_pixels(maps: Tensor, share: float = TOP_SHARE) -> Tensor:
    flat = maps.flatten(1)
    top = flat.topk(max(1, round(share * flat.shape[1]))).indices
    return torch.zeros_like(flat).scatter_(1, top, 1).view_as(maps)


def top_k_overlap(a: Tensor, b: Tensor) -> Tensor:
    top = top_pixels(a)
    return (top * top_pixels(b)).sum((1, 2)) / top.sum((1, 2))


def mass_centre(maps: Tensor) -> Tensor:
    """N×2, as fractions of the height and width. A blank map's is the middle."""
    maps = maps.abs() + 1e-9
    profiles = maps.sum(2), maps.sum(1)
    positions = [(torch.arange(p.shape[1]).to(p) + 0.5) / p.shape[1] for p in profiles]
    return torch.stack([p @ at / p.sum(1) for p, at in zip(profiles, positions)], dim=1)


def centre_shift(a: Tensor, b: Tensor) -> Tensor:
    return (mass_centre(a) - mass_centre(b)).norm(dim=1)


def is_blank(maps: Tensor) -> Tensor:
    return ~maps.flatten(1).any(1)


class Spread:
    """The mean MSE of a stream of maps to their own mean, which is also the Fid of the best constant map."""

    def __init__(self) -> None:
        self.count = 0
        self.total = self.squares = torch.zeros((), dtype=torch.float64)

    def add(self, maps: Tensor) -> None:
        maps = maps.cpu().double()
        self.count += len(maps)
        self.total, self.squares = self.total + maps.sum(0), self.squares + maps.square().sum(0)

    def merge(self, other: "Spread") -> None:
        self.count += other.count
        self.total, self.squares = self.total + other.total, self.squares + other.squares

    @property
    def value(self) -> float | None:
        if self.count < 2:
            return None
        return float((self.squares / self.count - (self.total / self.count) ** 2).mean().clamp_min(0))


def _windows(side: int, like: Tensor) -> Tensor:
    width = min(11, side)
    offsets = (torch.arange(side) - torch.arange(side - width + 1)[:, None] - (width - 1) / 2).to(like)
    return torch.where(offsets.abs() < width / 2, -(offsets**2) / (2 * 1.5**2), -torch.inf).softmax(1)
