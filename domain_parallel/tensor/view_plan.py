"""Taking a view of a rank's piece."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._torch import private
from ..comm.mesh import MeshInfo
from ..comm.redistribute import redistribute
from ..layout.cut import Layout
from ..layout.views import Diagonal, Geometry, Lattice, Reshape
from .spec import Spec, TensorMeta, piece_dtype, spec_of


@dataclass(frozen=True, eq=False)
class View:
    """A view op, apart from the layout that it meets. `kernel` takes an `Opaque` one."""

    geometry: Geometry
    source: TensorMeta
    form: TensorMeta
    kernel: Callable[[torch.Tensor], torch.Tensor] | None = None


class ViewPlan:
    """A view, planned for one layout of its source."""

    def __init__(self, view: View, layout: Layout, mesh: MeshInfo) -> None:
        self.view, self.mesh = view, mesh
        self.before, self.after, self.result = view.geometry.push(layout)
        self.moves = self.before.splits != self.after.splits
        self.shape = self.result.local_shape(mesh.me)
        self._last: tuple[Any, list[int], int] = (None, [], 0)
        if isinstance(view.geometry, Lattice) and 0 not in self.shape:
            self.starts = view.geometry.local_starts(self.after, mesh.me)

    def take(self, piece: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The view's piece and, if that is no alias of `piece`, the copy of the source that it is an alias of."""
        view, geometry = self.view, self.view.geometry
        source = piece
        if self.moves:
            source = redistribute(
                self.mesh, piece.reshape(self.before.local_shape(self.mesh.me)), self.before, self.after
            )
        if 0 in self.shape:
            local = source.new_empty(self.shape, dtype=piece_dtype(view.form.dtype, self.result))
        elif isinstance(geometry, Reshape):
            local = source.reshape(*self.shape) if self.shape else source.reshape(())
            if not source.is_contiguous() and local.untyped_storage() is not source.untyped_storage():
                source = local
        elif isinstance(geometry, Lattice) and private.is_tracing():
            local = self._by_steps(source, geometry)
        elif isinstance(geometry, Lattice):
            if (strides := source.stride()) != self._last[0]:
                self._last = (strides, *self._lattice(strides, geometry))
            local = source.as_strided(self.shape, self._last[1], source.storage_offset() + self._last[2])
        elif isinstance(geometry, Diagonal):
            local = source.diagonal(geometry.local_offset(self.after, self.mesh.me), *geometry.dims)
        else:
            assert view.kernel is not None
            try:
                local = view.kernel(source)
            except RuntimeError:  # the global strides allow the view, those of this piece do not
                source = source.clone(memory_format=torch.contiguous_format)
                local = view.kernel(source)
        return local, source if self.moves or source is not piece else None

    def _lattice(self, old: tuple[int, ...], lattice: Lattice) -> tuple[list[int], int]:
        """The strides and the offset of the view, in a piece with the strides `old`."""
        strides = [
            stride if size == 1 else 0 if dim is None else old[dim] * lattice.steps[dim]
            for dim, size, stride in zip(lattice.sources, lattice.shape, self.view.form.strides, strict=True)
        ]
        return strides, sum(start * stride for start, stride in zip(self.starts, old, strict=True))

    def _by_steps(self, piece: torch.Tensor, lattice: Lattice) -> torch.Tensor:
        """The same view without a word about strides, which a compiler chooses for itself."""
        sizes = {dim: size for dim, size in zip(lattice.sources, self.shape, strict=True) if dim is not None}
        for dim, (start, step) in enumerate(zip(self.starts, lattice.steps, strict=True)):
            if sizes.get(dim, 1) != piece.shape[dim]:
                piece = torch.ops.aten.slice(piece, dim, start, start + (sizes.get(dim, 1) - 1) * step + 1, step)
        dropped = [dim for dim in range(piece.ndim) if dim not in sizes]
        piece = piece.permute([*dropped, *sizes])[(0,) * len(dropped)]
        return piece[tuple(None if dim is None else slice(None) for dim in lattice.sources)].expand(self.shape)

    def write_back(self, mirror: torch.Tensor, piece: torch.Tensor) -> None:
        if self.moves:
            mirror = redistribute(
                self.mesh, mirror.reshape(self.after.local_shape(self.mesh.me)), self.after, self.before
            )
        is_alias = mirror.untyped_storage() is piece.untyped_storage()  # after a move in which nothing moved
        piece.copy_((mirror.clone() if is_alias else mirror).reshape(piece.shape))


view_plan = functools.lru_cache(maxsize=4096)(ViewPlan)


@functools.lru_cache(maxsize=4096)
def viewed(view: View, source: Spec) -> tuple[ViewPlan, Spec]:
    step = view_plan(view, source.layout, source.mesh)
    loose = source.loose and not step.result.splits
    return step, spec_of(view.form, step.result, source.mesh, source.deferred, loose, source.hints)
