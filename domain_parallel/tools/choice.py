"""Which mesh and which cuts serve a model best on a given number of ranks."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..api.sharding import mesh_axes
from ..errors import LayoutError, UserError
from ..layout.balance import balanced_sizes
from ..layout.cut import Split, bounds_of, even_sizes
from ..runtime import job
from .dry_run import Play, Stage, play_rank
from .explain import Optimizer, adamw, fullest, mean_square, played_device, stage_of
from .hardware import Hardware
from .inputs import Dims, Inputs, as_module, domain_of, usual_dims
from .text import size_text, table_text, time_text

COMPACT, REFINED = 3, 3  # for each data axis, so many meshes that cut several dims; so many of all get aligned cuts


class Option(NamedTuple):
    """`init_mesh(domain, data)` and `shard(x, mesh, dim, sizes)`, with what a step then takes on the fullest rank."""

    data: int
    pieces: tuple[int, ...]  # for each dim that may be cut
    dims: tuple[int, ...]
    extents: tuple[int, ...]
    align: int = 1
    seconds: float = math.inf
    peak_bytes: int = 0
    bytes: int = 0
    stride: int = 1  # by which the model coarsens the grid
    error: str = ""
    network_bytes: int = 0

    @property
    def _cut(self) -> list[int]:
        return [at for at, count in enumerate(self.pieces) if count > 1] or [0]

    @property
    def domain(self) -> tuple[int, ...]:
        return tuple(self.pieces[at] for at in self._cut)

    @property
    def dim(self) -> tuple[int, ...]:
        return tuple(self.dims[at] for at in self._cut)

    @property
    def sizes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(balanced_sizes(self.extents[at], self.pieces[at], self.align) for at in self._cut)


# For an option: the mesh's axes, and what to play on it.
Stager = Callable[[Option], tuple[dict[str, int], Stage]]


class Ranking(list[Option]):
    """The options that fit, the quickest first. `unfit` has the others."""

    def __init__(self, options: Sequence[Option], hardware: Hardware) -> None:
        ordered = sorted(options, key=lambda option: (option.seconds, option.network_bytes))
        super().__init__(option for option in ordered if not option.error and option.peak_bytes <= hardware.memory)
        self.unfit, self.hardware = [option for option in ordered if option not in self], hardware

    @property
    def leaders(self) -> list[Option]:
        """Those that fit, or if there are none, those that run, the smallest first."""
        return self or sorted((option for option in self.unfit if not option.error), key=lambda o: o.peak_bytes)

    def __str__(self) -> str:
        rows = [["data", "pieces", "align", "predicted step", "peak memory", "sent", "network", ""]]
        for option in (*self, *self.unfit):
            figures = [
                time_text(option.seconds),
                *map(size_text, (option.peak_bytes, option.bytes, option.network_bytes)),
            ]
            note = "fails" if option.error else "" if option in self else "does not fit"
            mesh = [str(option.data), " x ".join(map(str, option.pieces)), str(option.align)]
            rows.append([*mesh, *([""] * len(figures) if option.error else figures), note])
        return table_text(rows, left=2) + ("" if self else f"\nNone fits in {size_text(self.hardware.memory)}.")


def _factors(count: int, limits: Sequence[int]) -> Iterator[tuple[int, ...]]:
    if not limits:
        if count == 1:
            yield ()
        return
    for first in (n for n in range(min(count, limits[0]), 0, -1) if count % n == 0):
        yield from ((first, *rest) for rest in _factors(count // first, limits[1:]))


def _border(pieces: Sequence[int], extents: Sequence[int], hardware: Hardware) -> float:
    """The area of all cuts. Those within a node count less, by as much as its link is quicker."""
    node, discount, total = hardware.node_size, hardware.bandwidth / hardware.node_bandwidth, 0.0
    for axis, (count, extent) in enumerate(zip(pieces, extents, strict=True)):
        stride = math.prod(pieces[axis + 1 :])
        between = sum((at - 1) * stride // node != at * stride // node for at in range(1, count))
        total += (between + (count - 1 - between) * discount) / extent
    return total


def _candidates(
    ranks: int, datas: Sequence[int], dims: tuple[int, ...], extents: tuple[int, ...], hardware: Hardware
) -> Iterator[Option]:
    for data in datas:
        shapes = list(_factors(ranks // data, extents))
        slabs = [shape for shape in shapes if max(shape) == math.prod(shape)]
        blocks = sorted(set(shapes) - set(slabs), key=lambda s: (_border(s, extents, hardware), s))
        yield from (Option(data, shape, dims, extents) for shape in (*slabs, *blocks[:COMPACT]))


def _stride(play: Play, option: Option) -> int:
    """Find the model's patch size or total stride, from the coarsest version of a cut that the step makes."""
    strides = [1]
    for first in (split for layout in play.inputs[:1] for split in layout.splits if split.dim in option.dim):
        alike = (s for splits in play.cuts for s in splits if s.axes == first.axes and s.dim is not None and not s.sole)
        strides += (round(first.period / split.period) for split in alike)
    return max(strides)


def _tried(option: Option, stager: Stager, batch: int, hardware: Hardware, device: str) -> Option:
    sizes = [even_sizes(batch, option.data), *option.sizes]
    splits = tuple(Split((axis,), axis, bounds_of(cut)) for axis, cut in enumerate(sizes))
    try:
        axes, stage = stager(option)
        rank = fullest(list(map(len, sizes)), Counter({splits: 1}), hardware.node_size, within=0.02)
        play = play_rank(stage, axes, rank, hardware, device)
    except (LayoutError, UserError) as error:
        return option._replace(error=str(error))
    return option._replace(
        seconds=play.seconds,
        peak_bytes=play.peak_bytes,
        bytes=play.bytes,
        network_bytes=play.network_bytes,
        stride=_stride(play, option),
    )


def rank_options(
    stager: Stager,
    shape: Sequence[int],
    dims: Sequence[int],
    ranks: int,
    data: int | None,
    hardware: Hardware,
    device: str,
    together: bool = False,
) -> Ranking:
    """Play and rank the meshes that could cut `dims`. With `together`, all ranks call this, and share the work."""
    batch, extents = 1 if 0 in dims else shape[0], tuple(shape[dim] for dim in dims)
    datas = [n for n in ([data] if data else range(1, min(batch, ranks) + 1)) if ranks % n == 0]
    if not (options := list(_candidates(ranks, datas, tuple(dims), extents, hardware))):
        fixed = f" with data={data}" if data else ""
        raise LayoutError(f"no mesh of {ranks} ranks{fixed} divides a batch of {batch} on {extents}.")

    def tried(options: list[Option]) -> list[Option]:
        share = options[job.rank() :: job.size()] if together else options
        done = [_tried(option, stager, batch, hardware, device) for option in share]
        return list(itertools.chain(*job.collect(done))) if together else done

    if not (leaders := Ranking(options := tried(options), hardware).leaders[:REFINED]):
        raise LayoutError(options[0].error)
    refined = [o._replace(align=o.stride) for o in leaders if o._replace(align=o.stride).sizes != o.sizes]
    return Ranking([*options, *tried(refined)], hardware)


def choose_mesh(
    model: Callable[..., Any],
    *inputs: Any,
    ranks: int,
    hardware: Hardware | None = None,
    data: int | None = None,
    dim: Dims | None = None,
    kwargs: Mapping[str, Any] | None = None,
    split: Mapping[str, Any] | str | None = None,
    shard_parameters: bool | str = False,
    loss: Callable[[Any], Tensor] = mean_square,
    optimizer: Optimizer | None = adamw,
    device: str | None = None,
    quiet: bool = False,
) -> Ranking:
    """Explain the model on the meshes of `ranks` ranks, print them, and return those that fit, the quickest first.

    data: fixes the data axis. By default all that the batch allows are tried.
    dim: the dims of the largest input that may be cut. By default those of its grid.
    The others are as for `explain`.
    """
    module, (ranks, _) = as_module(model), domain_of([ranks, data or 1])
    whole = Inputs(inputs, kwargs, 1, 1, dim, None)
    shape, device = whole.largest.shape, played_device(device, whole)
    dims = usual_dims(shape, max(1, len(shape) - 2)) if dim is None else [dim] if isinstance(dim, int) else dim

    def stager(option: Option) -> tuple[dict[str, int], Stage]:
        given = Inputs(inputs, kwargs, option.domain, option.data, option.dim, option.sizes)
        return mesh_axes(option.domain, option.data), stage_of(module, given, loss, optimizer, split, shard_parameters)

    ranking = rank_options(stager, shape, [d % len(shape) for d in dims], ranks, data, hardware or Hardware(), device)
    if not quiet and job.rank() == 0:
        print(ranking)
    return ranking
