"""A workload's step under each library. All of this runs on the ranks."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import by_hand
import torch
import torch.distributed as dist
import torch.nn.functional as F
from measure import device
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from workloads import OVERLAPPING, STRETCH_ON_GPUS, WORKLOADS

TOLERANCE = 2e-3  # of a tensor's largest value, in float32


@functools.cache
def mesh() -> DeviceMesh:
    return init_device_mesh(device(), (dist.get_world_size(),), mesh_dim_names=("domain",))


class Whole:
    """Plain PyTorch: every rank computes the whole sample."""

    def cut(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor

    def prepare(self, model: nn.Module) -> nn.Module:
        return model

    def scope(self) -> Any:
        return contextlib.nullcontext()

    def as_step(self, passes: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return passes

    def complete_gradients(self, model: nn.Module) -> None:
        pass

    def whole(self, output: Tensor) -> Tensor:
        return complete(output)


class Eager(Whole):
    def __init__(self) -> None:
        import domain_parallel

        self.library = domain_parallel

    def cut(self, tensor: Tensor, dim: int) -> Tensor:
        return self.library.shard(tensor, mesh(), dim)

    def prepare(self, model: nn.Module) -> nn.Module:
        return self.library.parallelize(model, mesh())

    def scope(self) -> Any:
        return self.library.strict()


class Ours(Eager):
    def as_step(self, passes: Callable[[], Tensor]) -> Callable[[], Tensor]:
        warnings.filterwarnings("error", "capture runs")
        return self.library.capture(passes)


class ByHand(Whole):
    def cut(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.chunk(mesh().size(), dim)[dist.get_rank()].clone()

    def prepare(self, model: nn.Module) -> nn.Module:
        return by_hand.ConvNet(*model.children())

    def complete_gradients(self, model: Any) -> None:
        model.average_gradients()

    def whole(self, output: Tensor) -> Tensor:
        dist.all_gather(pieces := [torch.empty_like(output) for _ in range(mesh().size())], output.contiguous())
        return torch.cat(pieces, 2)


class PhysicsNeMo(Whole):
    def __init__(self) -> None:
        from physicsnemo import domain_parallel

        self.library = domain_parallel
        domain_parallel.register_custom_ops()  # which it does by itself only where there is a GPU

    def cut(self, tensor: Tensor, dim: int) -> Tensor:
        piece = tensor.chunk(mesh().size(), dim)[dist.get_rank()].clone()
        return self.library.ShardTensor.from_local(piece, mesh(), [Shard(dim)])


class DTensor(Whole):
    def cut(self, tensor: Tensor, dim: int) -> Tensor:
        return distribute_tensor(tensor, mesh(), [Shard(dim)], src_data_rank=None)

    def prepare(self, model: nn.Module) -> nn.Module:
        return distribute_module(model, mesh())

    def scope(self) -> Any:
        return implicit_replication()

    def complete_gradients(self, model: nn.Module) -> None:
        for parameter in model.parameters():  # it leaves their sums pending
            if any(placement.is_partial() for placement in getattr(parameter.grad, "placements", ())):
                parameter.grad = parameter.grad.redistribute(placements=parameter.placements)


@functools.cache
def contender(name: str) -> Whole:
    peers = {"PhysicsNeMo": PhysicsNeMo, "DTensor": DTensor}
    return {"whole": Whole, "ours": Ours, "eager": Eager, "by hand": ByHand, **peers}[name]()


def complete(tensor: Any) -> Tensor:
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


class Step:
    """Forward, a mean of squares, and backward. A workload without parameters only runs forward."""

    def __init__(
        self, library: str, work: str, dim: int | None = None, scale: float = 1, compiled: bool = False
    ) -> None:
        """`scale` stretches the dim that the workload cuts."""
        scale *= STRETCH_ON_GPUS if device() == "cuda" else 1
        build, shape, usual = (WORKLOADS | OVERLAPPING)[work]
        self.library = contender(library)
        torch.manual_seed(0)
        model, x = build(), torch.randn([int(size * scale) if d == usual else size for d, size in enumerate(shape)])
        self.model = self.library.prepare(model.to(device()))
        self.x = self.library.cut(x.to(device()), usual if dim is None else dim)
        self.parameters = dict(self.model.named_parameters())
        forward, x, trains = (
            torch.compile(self.model, dynamic=False) if compiled else self.model,
            self.x,
            self.parameters,
        )

        def passes() -> Tensor:
            out = forward(x)
            if trains:
                out.square().mean().backward()
            return out.detach()

        self._passes = self.library.as_step(passes)

    def _run(self) -> Tensor:
        with self.library.scope():
            out = self._passes()
            self.library.complete_gradients(self.model)
        return out

    def __call__(self) -> None:
        self._run()
        self.model.zero_grad()

    def answers(self) -> dict[str, Any]:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            for _ in range(2 if isinstance(self.library, Ours) else 0):  # so that a replay is checked
                self()
            found = {"the output": self.library.whole(self._run())}
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                found[f"the gradient of {name}"] = complete(parameter.grad)
        self.model.zero_grad()
        return {name: tensor.numpy(force=True) for name, tensor in found.items()}

    def bytes_held(self) -> int:
        """Before a step: this rank's input and parameters."""
        tensors = (t.to_local() if hasattr(t, "to_local") else t for t in (self.x, *self.parameters.values()))
        return sum(tensor.nbytes for tensor in tensors)

    def traffic(self) -> tuple[int, int]:
        from domain_parallel.comm import traffic

        with traffic() as sent:
            self()
        return sent.messages, sent.bytes


def first_difference(found: dict[str, Any], expected: dict[str, Any]) -> str | None:
    """A gradient that is zero in exact arithmetic is measured against the largest of the others."""
    floor = max([abs(array).max() for array in list(expected.values())[1:]], default=0) / 100
    for name, array in expected.items():
        if name not in found:
            return f"{name} is missing"
        if found[name].shape != array.shape:
            return f"{name} has the wrong shape"
        if not abs(found[name] - array).max() <= TOLERANCE * max(abs(array).max(), floor):
            return f"{name} is wrong"
    return None


class TinyOps:
    """Four ops on 256 numbers, forward."""

    COUNT = 4

    def __init__(self, library: str) -> None:
        self.x = contender(library).cut(torch.randn(16, 16).to(device()), 0)

    def _run(self) -> tuple[Tensor, ...]:
        x = self.x
        return x + x, x * 2.0, F.gelu(x), x.view(16, 4, 4)

    __call__ = _run

    def answers(self) -> dict[str, Any]:
        return {f"op {at}": complete(result).numpy(force=True) for at, result in enumerate(self._run())}
