"""Conditional generation by EDM (Karras et al. 2022), for targets that are normalised to unit variance.

With the angle t = atan(sigma), EDM's scaled input is `cos(t) target + sin(t) noise`, its network's goal is
`sin(t) target - cos(t) noise`, and its weighted loss is the plain mean square error of that. The goal is the negative
of the input's derivative in t, so sampling integrates the network's output from t near pi / 2 down to 0.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ... import shard_alike
from ...data.batches import Batch
from ...data.outline import Outline
from ...devices import upload
from ...ops.random_bits import as_unit, random_bits
from ..config.schema import Config
from ..model import takes_condition
from ..trained import Trained
from .base import Criterion
from .channels import Predictor, Wiring
from .grid import GridTask
from .losses import Loss, LossFunction, loss_function

LOG_SIGMA = -0.3, 1.4  # the mean and deviation of its normal distribution in training
LARGEST_SIGMA = 80


def network(model: nn.Module, given: Sequence[Tensor], noisy: Tensor, sigma: Tensor) -> Tensor:
    """Call the model with each example's noise level as its last channel, and as its first condition if it takes any.

    `given` has the input, and then the data's own conditions if there are any.
    """
    level = sigma.log() / 4
    channel = torch.ones_like(noisy[:, :1]) * per_example(level, noisy)
    x = torch.cat([given[0], noisy, channel], 1)
    return model(x, torch.cat([level[:, None], *given[1:]], 1)) if takes_condition(model) else model(x)


def per_example(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1))


def denoising_loss(loss: Loss, wiring: Wiring, model: nn.Module, batch: Batch) -> Tensor:
    target = batch.target
    # Both draws come from the CPU's generator, so that a run has the same losses on any kind of device.
    sigma = upload((LOG_SIGMA[0] + LOG_SIGMA[1] * torch.randn(len(target), device="cpu")).exp(), target.device)
    noise = torch.empty_like(target).normal_(generator=torch.default_generator)
    angle = per_example(sigma.atan(), target)
    output = network(model, wiring.split(batch.input), angle.cos() * target + angle.sin() * noise, sigma)
    return loss(output, angle.sin() * target - angle.cos() * noise, batch.weight, [batch.input])


def velocity_of(model: nn.Module, given: Sequence[Tensor], missing: Tensor) -> Callable[[Tensor, float], Tensor]:
    """Return what `sample` integrates, for these inputs."""

    def velocity(x: Tensor, angle: float) -> Tensor:
        sigma = torch.full((len(x),), math.tan(angle), dtype=x.dtype, device=x.device)
        output = shard_alike(x, network(model, given, x, sigma))[1]
        # Where there is no value, as on land, the model learnt nothing, and must still see a target of zero.
        return torch.where(missing, x * (-1 / math.tan(angle)), output)

    return velocity


def sample(velocity: Callable[[Tensor, float], Tensor], noise: Tensor, steps: int) -> Tensor:
    """Integrate `velocity(x, t)` by Adams-Bashforth's rule of second order, in steps that shrink towards t = 0."""
    angles = [math.atan(LARGEST_SIGMA) * (1 - step / steps) ** 2 for step in range(steps + 1)]
    x, before = noise, None
    for angle, next_angle in itertools.pairwise(angles):
        now, length = velocity(x, angle), angle - next_angle
        slope = now if before is None else now + (now - before[0]) * (length / (2 * before[1]))
        x, before = x + length * slope, (now, length)
    return x


class Diffusion(GridTask):
    def __init__(
        self, config: Config, mesh: DeviceMesh, trained: Trained | None = None, like: Outline | None = None
    ) -> None:
        super().__init__(config, mesh, trained, like)
        self.members = config.task.members

    def build_loss(self) -> LossFunction:
        return loss_function(self.config, "mse", self.config.train.gradient_weight, self.examples.periodic)

    def criterion(self) -> Criterion[Batch]:
        return functools.partial(denoising_loss, self.loss(), self.wiring())

    def predictor(self, model: nn.Module, batch: Batch, places: Sequence[tuple[int, int]], member: int) -> Predictor:
        size, grid, steps = len(places), batch.target.shape[2:], itertools.count()
        absent = np.broadcast_to(np.isnan(batch.slab.offset), batch.slab.target.shape)
        missing = self.slabs.start(absent, size, grid)().bool()
        wiring = self.wiring()

        def predict(given: Tensor) -> Tensor:
            velocity = velocity_of(model, wiring.split(given), missing)
            noise = self._noise(places, batch.target.shape[1:], member, next(steps))
            return wiring.bounded(sample(velocity, noise, self.config.task.sampler_steps), given)

        return predict

    def _noise(self, places: Sequence[tuple[int, int]], shape: Sequence[int], member: int, step: int) -> Tensor:
        """Draw noise that follows from the seed, member, step, example and point, but not the mesh or the batch."""
        region = self.slabs.region(shape[1:])
        counters = np.ravel_multi_index(np.ix_(range(shape[0]), *(range(p.start, p.stop) for p in region)), shape)
        own = places[self.slabs.rows(len(places))]
        noise = np.empty((len(own), *counters.shape), np.float32)
        for row, place in zip(noise, own):
            key = np.random.default_rng([self.config.seed, member, step, *place]).integers(1 << 62)
            bits = random_bits(int(key), torch.tensor(0), torch.tensor(counters))
            row[...] = torch.special.ndtri(as_unit(bits)).numpy()
        return self.slabs.start(noise, len(places), shape[1:])()
