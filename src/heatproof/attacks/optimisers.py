"""How a gradient becomes the next iterate."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from heatproof.attacks.balls import Ball, LInfinity, per_pixel
from heatproof.systems.base import PerImage


class Optimiser(PerImage, ABC):
    @abstractmethod
    def __call__(self, ball: Ball, images: Tensor, gradient: Tensor, loss: Tensor, step: int, steps: int) -> Tensor:
        """Lower the loss."""


class FixedSteps(Optimiser):
    """Madry et al.'s PGD."""

    def __init__(self, size: float | Tensor) -> None:
        self.size = size

    def __call__(self, ball: Ball, images: Tensor, gradient: Tensor, loss: Tensor, step: int, steps: int) -> Tensor:
        return ball.project(images - self.size * ball.steepest(gradient))


class AnnealedAdam(Optimiser):
    """Adam with a short memory, on normalised gradients, with a rate that falls by cosine to ε/200.

    Min-max scaling makes map losses very sharp near their optimum, so the small last steps matter as much as the
    large first ones.
    """

    MOMENTUM, MEMORY, LOOKAHEAD, LAST_RATE = 0.85, 0.7, 0.15, 0.005
    FALL = 1.0
    """The cosine's exponent."""

    def __init__(self, first_rate: float) -> None:
        self.first_rate = first_rate

    def __call__(self, ball: Ball, images: Tensor, gradient: Tensor, loss: Tensor, step: int, steps: int) -> Tensor:
        gradient = gradient / gradient.abs().mean((1, 2, 3), keepdim=True).clamp_min(1e-30)
        if step == 0:
            self.velocity, self.power = torch.zeros_like(gradient), torch.zeros_like(gradient)
        self.velocity.lerp_(gradient, 1 - self.MOMENTUM)
        direction = self.velocity.lerp(gradient, self.LOOKAHEAD)
        share = ((1 + math.cos(math.pi * step / steps)) / 2) ** self.FALL
        rate = ball.eps * (self.LAST_RATE + self.first_rate * share)
        if not isinstance(ball, LInfinity):
            return ball.project(images - rate * 0.6 * ball.steepest(direction))
        self.power.mul_(self.MEMORY).addcmul_(gradient, gradient, value=1 - self.MEMORY)
        rate = rate * (math.sqrt(1 - self.MEMORY ** (step + 1)) / (1 - self.MOMENTUM ** (step + 1)))
        return ball.project(images.addcdiv(direction.mul_(-rate), self.power.sqrt().add_(1e-8)))


class BriskAdam(AnnealedAdam):
    """Forgets sooner and slows down later, which suits a map that can be drawn almost exactly."""

    MEMORY, FALL = 0.5, 0.75


class NimbleAdam(BriskAdam):
    """For a search too short to outlast a long momentum."""

    MOMENTUM = 0.7


class AveragingSigns(Optimiser):
    """For noisy gradients: steps along a long average of them, with a size that falls by cosine."""

    MOMENTUM = 0.8

    def __init__(self, first_rate: float) -> None:
        self.first_rate = first_rate

    def __call__(self, ball: Ball, images: Tensor, gradient: Tensor, loss: Tensor, step: int, steps: int) -> Tensor:
        self.velocity: Tensor = self.velocity.lerp(gradient, 1 - self.MOMENTUM) if step else gradient
        rate = ball.eps * (0.01 + self.first_rate * (1 + math.cos(math.pi * step / steps)) / 2)
        return ball.project(images - rate * ball.steepest(self.velocity))


class APGD(Optimiser):
    """Croce and Hein 2020: steps of 2ε with momentum, halved for an image whenever its loss stalls."""

    best: Tensor
    best_gradient: Tensor
    best_loss: Tensor
    last_loss: Tensor
    previous: Tensor
    falls: Tensor
    checkpoint: int

    def __call__(self, ball: Ball, images: Tensor, gradient: Tensor, loss: Tensor, step: int, steps: int) -> Tensor:
        if step == 0:
            self._begin(ball, images, gradient, loss, steps)
        self.falls = self.falls + (loss < self.last_loss)
        better = per_pixel(loss < self.best_loss)
        self.best, self.best_gradient = images.where(better, self.best), gradient.where(better, self.best_gradient)
        self.last_loss, self.best_loss = loss, torch.minimum(loss, self.best_loss)
        if step == self.checkpoint:
            images, gradient = self._halve_where_stalled(images, gradient, steps)
        ahead = ball.project(images - per_pixel(self.size) * ball.steepest(gradient))
        if step:
            ahead = ball.project(images + 0.75 * (ahead - images) + 0.25 * (images - self.previous))
        self.previous = images
        return ahead

    def _begin(self, ball: Ball, images: Tensor, gradient: Tensor, loss: Tensor, steps: int) -> None:
        self.size = torch.ones_like(loss) * (2 * ball.eps)
        self.best, self.best_gradient = images, gradient
        self.last_loss = self.best_loss = self.best_at_checkpoint = loss
        self.falls, self.halved = torch.zeros_like(loss), torch.ones_like(loss, dtype=torch.bool)
        self.checkpoint = self.window = max(int(0.22 * steps), 1)

    def _halve_where_stalled(self, images: Tensor, gradient: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        stuck = ~self.halved & (self.best_loss >= self.best_at_checkpoint)
        self.halved = (self.falls <= 0.75 * self.window) | stuck
        self.size = torch.where(self.halved, self.size / 2, self.size)
        self.falls, self.best_at_checkpoint = torch.zeros_like(self.falls), self.best_loss
        self.window = max(self.window - max(int(0.03 * steps), 1), int(0.06 * steps), 2)
        self.checkpoint += self.window
        back = per_pixel(self.halved)
        return self.best.where(back, images), self.best_gradient.where(back, gradient)
