"""What a training step would hold and send, on any mesh, found in one process without data."""

from __future__ import annotations

import functools
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._torch import private
from ..api import auto_split
from ..api.parallel import parallelize
from ..comm.mesh import known_meshes
from ..errors import LayoutError
from ..layout.cut import Split
from ..runtime import job
from ..tensor.spec import TensorMeta, copy_form
from . import fake_tensor
from .dry_run import Play, Stage, play_rank, running
from .explanation import Explanation
from .hardware import Hardware
from .inputs import Dims, Inputs, as_module, copy_of, laid_out, layout_of
from .sharded_parameters import play_fsdp
from .wholes import watch_wholes

ALL_UP_TO = 8  # ranks are all played. Of more, the first and the fullest ones
NEARLY = 0.05  # a rank that holds so much less than the fullest, but has more neighbours, is played too

Optimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


def mean_square(output: Any) -> Tensor:
    """The loss that stands in for the user's: the mean square of each output, added up."""
    leaves = [leaf for leaf in private.pytree.tree_leaves(output) if isinstance(leaf, Tensor)]
    terms = [(t.abs() if t.is_complex() else t).square().mean() for t in leaves if t.requires_grad]
    return sum(terms[1:], terms[0]) if terms else torch.zeros(())


def adamw(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, fused=all(parameter.is_floating_point() for parameter in parameters))


def stand_in(tensor: Tensor, known: bool = False) -> Tensor:
    """Inside a dry run, a fake tensor like this one, which may be a meta tensor. A small `known` one is copied."""
    with private.no_torch_function():
        form = copy_form(TensorMeta.of(tensor, fake_tensor.CPU))
    if known and type(tensor) is Tensor and not tensor.is_meta and tensor.numel() <= fake_tensor.REAL_ELEMENTS:
        return tensor.detach().to("cpu", copy=True)
    return fake_tensor.fake(form).new_empty_strided(form.shape, form.strides)


def fake_copy(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    """Inside a dry run. Small buffers keep their values, since they may be indices or masks."""

    def convert(tensor: Tensor) -> Tensor:
        if (layout := layout_of(tensor)) and layout.mesh != tuple(mesh.shape):
            raise LayoutError(f"a parameter is split over a mesh of shape {layout.mesh}. Pass split= instead.")
        return laid_out(stand_in(tensor, not isinstance(tensor, nn.Parameter)), layout, mesh)

    return copy_of(model, convert)


def take_first_step(optimizer: torch.optim.Optimizer) -> None:
    """Its state is made in the first step, and counts in all later ones."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    optimizer.step()
    optimizer.zero_grad()


def stage_of(
    model: nn.Module,
    inputs: Inputs,
    loss: Callable[[Any], Tensor],
    optimizer: Optimizer | None,
    split: Any,
    shard_parameters: bool | str,
) -> Stage:
    def stage(mesh: DeviceMesh) -> tuple[nn.Module, Callable[[], None]]:
        tensors = []
        for at, tensor in enumerate(inputs.tensors):
            whole = stand_in(tensor, known=at not in inputs.dims and not tensor.is_floating_point())
            tensors.append(inputs.cut(at, whole, mesh).detach().requires_grad_(tensor.requires_grad))
        args, kwargs = inputs.call_with(tensors)
        twin, play = parallelize(fake_copy(model, mesh), mesh, split=split), running().play
        with running().calling():
            play.auto_cuts = auto_split.settle(twin, args, kwargs)
        play.wholes = watch_wholes(twin, args, kwargs, with_parameters=not shard_parameters)
        twin = play_fsdp(twin, mesh, shard_parameters)
        trained = [parameter for parameter in twin.parameters() if parameter.requires_grad]
        updater = optimizer(trained) if optimizer and trained else None
        if updater:
            take_first_step(updater)

        def step() -> None:
            if (value := loss(twin(*args, **kwargs))).requires_grad:
                value.backward()
            if updater:
                updater.step()

        return twin, step

    return stage


def fullest(shape: Sequence[int], cuts: Counter[tuple[Split, ...]], per_node: int, within: float) -> int:
    """The rank that holds most of all tensors so cut.

    Of those `within` a share of it, one with most neighbours, and then with most of them on other nodes.
    """
    coordinates = np.indices(shape).reshape(len(shape), -1)
    loads = np.zeros(coordinates.shape[1])
    for splits, nbytes in cuts.items():
        parts = (np.ravel_multi_index(tuple(coordinates[list(s.axes)]), [shape[a] for a in s.axes]) for s in splits)
        loads += nbytes * math.prod(np.array(s.sizes)[at] / s.period for s, at in zip(splits, parts, strict=True))
    inner = ((coordinates > 0) & (coordinates < np.array(shape)[:, None] - 1)).sum(0)
    ranks, remote = np.arange(len(loads)), np.zeros(len(loads))
    for axis in {axis for splits in cuts for split in splits for axis in split.axes}:
        for step in (-1, 1):
            exists = (coordinates[axis] + step >= 0) & (coordinates[axis] + step < shape[axis])
            remote += exists & ((ranks + step * math.prod(shape[axis + 1 :])) // per_node != ranks // per_node)
    return int(np.lexsort((-loads, -remote, -inner, loads < loads.max() * (1 - within)))[0])


def played_device(device: str | None, inputs: Inputs) -> str:
    """The kind of device to play: by default that of the ShardTensors among the inputs, or of the job, or a GPU."""
    if device is None:
        meshes = [tensor.device_mesh for tensor in inputs.tensors if layout_of(tensor)]  # type: ignore[attr-defined]
        device = next((mesh.device_type for mesh in (*meshes, *(m.device_mesh for m in known_meshes()))), "cuda")
    if str(device).partition(":")[0] not in ("cpu", "cuda"):
        raise LayoutError(f'device must be "cuda" or "cpu", but is {device!r}.')
    return str(device).partition(":")[0]


def explain_stage(
    stage: Stage, axes: dict[str, int], name: str, hardware: Hardware, device: str, ranks: Iterable[int] | None = None
) -> Explanation:
    count = math.prod(axes.values())
    play: Callable[[int], Play] = functools.cache(lambda rank: play_rank(stage, axes, rank, hardware, device))
    if ranks is None:
        shape, per_node = list(axes.values()), hardware.node_size
        full = (fullest(shape, play(0).cuts, per_node, within) for within in (1e-9, NEARLY))
        ranks = range(count) if count <= ALL_UP_TO else [0, *full]
    if not (chosen := list(ranks)) or not all(rank in range(count) for rank in chosen):
        raise LayoutError(f"explain: ranks={chosen} must be some of the mesh's, from 0 to {count - 1}.")
    return Explanation(name, axes, hardware, {rank: play(rank) for rank in sorted(set(chosen))})


def explain(
    model: Callable[..., Any],
    *inputs: Any,
    domain: Dims | None = None,
    data: int = 1,
    dim: Dims | Mapping[int, Dims] | None = None,
    sizes: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    split: Mapping[str, Any] | str | None = None,
    shard_parameters: bool | str = False,
    loss: Callable[[Any], Tensor] = mean_square,
    optimizer: Optimizer | None = adamw,
    hardware: Hardware | None = None,
    device: str | None = None,
    ranks: Iterable[int] | None = None,
    page: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Explanation:
    """Plays a training step of `model(*inputs)` on a mesh that need not exist, and prints what it holds and sends.

    Only shapes are used: the model and the inputs may be on the meta device, and are left as they are. Nothing is sent.

    domain, data: the mesh, as `init_mesh` takes it. By default that of the ShardTensors among the inputs, or two ranks.
    dim, sizes: the cut of the largest input and of those like it, as `shard` takes it. `dim` may also be a dict that
        gives the dims for each input tensor, by position.
    kwargs: further arguments of the model.
    split, shard_parameters: as `parallelize` takes them.
    loss: makes a scalar of the model's output.
    optimizer: makes one from a list of parameters; None leaves it out.
    device: "cuda" or "cpu", whose kernels and choices are played. By default that of the running job, or a GPU.
    ranks: those to play. By default all of up to 8, and of more the first and the fullest ones.
    page: an HTML file to write, with a picture of the cuts.
    """
    module, given = as_module(model), Inputs(inputs, kwargs, domain, data, dim, sizes)
    stage = stage_of(module, given, loss, optimizer, split, shard_parameters)
    name = getattr(model, "__name__", type(model).__name__)
    explanation = explain_stage(stage, given.axes, name, hardware or Hardware(), played_device(device, given), ranks)
    if page is not None and job.rank() == 0:
        explanation.write_page(page)
    if not quiet and job.rank() == 0:
        print(explanation)
    return explanation
