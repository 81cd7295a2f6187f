"""The data behind a ShardTensor, shared between aliases.

A root owns a piece and counts its writes. A view remembers how it was taken from its parent, and takes itself
again when the root has been written, reduced or recut since. Whether that sends anything depends on layouts alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._torch import private
from ..comm.collectives import start_all_reduce
from ..comm.mesh import MeshInfo, this_rank
from ..comm.redistribute import redistribute, start_cross_mesh
from ..errors import LayoutError
from ..layout.cut import Layout
from ..layout.recut import grown
from .lazy import MAX_DEPTH, LazyShard
from .spec import Spec, TensorMeta, plain_spec, spec_of
from .view_plan import View, viewed


def toggled(piece: torch.Tensor, form: TensorMeta) -> torch.Tensor:
    """Pieces never carry the lazy conjugate and negative bits: this maps stored values to logical ones, and back."""
    if form.conj:
        piece = piece.conj_physical()
    return piece.neg() if form.neg else piece


class ShardStorage:
    __slots__ = (
        "borrowed",
        "count_when_used",
        "mirror",
        "parent",
        "patterns",
        "piece",
        "escaped",
        "lazy",
        "shared",
        "root",
        "spec",
        "stamp",
        "version",
        "view",
    )

    patterns: Any  # of a root that has served as an index: see `patterns`

    # Views only:
    parent: ShardStorage
    view: View
    mirror: torch.Tensor | None  # the copy of the parent that the piece is an alias of, if a copy was needed
    stamp: int | None  # torch's count of writes to the root's piece, when such a copy was made

    def __init__(self, spec: Spec, piece: torch.Tensor | None, lazy: LazyShard | None = None) -> None:
        self.spec = spec
        self.piece: torch.Tensor = piece  # type: ignore[assignment]  # None only while there is a recipe
        self.lazy = lazy
        self.version = 0
        self.escaped = False  # the user holds the piece, so it must stay where it is
        self.borrowed = False  # the piece is that of a tensor in the autograd graph, which a write would go behind
        self.count_when_used: int | None = None  # torch's count of writes to a pinned piece, at its last tracked op
        self.shared: tuple[int, torch.Tensor] | None = None
        self.root: ShardStorage | None = None

    @staticmethod
    def plain(tensor: torch.Tensor, mesh: MeshInfo) -> ShardStorage:
        """A plain tensor is a replica."""
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.clone()
        return ShardStorage(plain_spec(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, mesh), tensor)

    def viewed(self, view: View) -> ShardStorage:
        if self.lazy is not None and self.lazy.depth > 2 * MAX_DEPTH:
            self.materialize()
        child = ShardStorage(self.spec, None)
        child.root, child.parent, child.view = self.root or self, self, view
        child._take()
        return child

    def _take(self) -> None:
        parent = self.parent
        step, self.spec = viewed(self.view, parent.spec)
        self.version = parent.version
        self.mirror = self.stamp = None
        if parent.lazy is None:
            self.lazy = None
            self.piece, self.mirror = step.take(parent.piece)
            if self.mirror is not None or (parent.root is not None and parent.stamp is not None):
                self.stamp = private.write_count((parent.root or parent).piece)
        else:
            self.lazy = parent.lazy.viewed(self.view, step.result)

    def _chain(self) -> list[ShardStorage]:
        """This view and its ancestors, without the root."""
        chain, value = [], self
        while value.root is not None:
            chain.append(value)
            value = value.parent
        return chain

    def fresh(self) -> ShardStorage:
        if self.root is not None and self.version != self.root.version:
            for value in reversed(self._chain()):
                if value.version != self.root.version:
                    value._take()
        elif self.root is not None and self.stamp is not None and self.stamp != private.write_count(self.root.piece):
            raise LayoutError(
                f"this view ({self.spec.layout}) holds a copy of its base's data, and the base has since been written "
                "through its plain piece. Write through the ShardTensor, or take the view after the write."
            )
        return self

    def peek(self) -> Spec:
        """The present spec, without any communication."""
        if self.root is None or self.version == self.root.version:
            return self.spec
        spec = self.root.spec
        for value in reversed(self._chain()):
            spec = viewed(value.view, spec)[1]
        return spec

    def _replace_root(self, piece: torch.Tensor, layout: Layout, loose: bool) -> None:
        root = self.root or self
        root.spec = spec_of(root.spec.form, layout, root.spec.mesh, False, loose)
        root.piece, root.lazy, root.count_when_used = piece, None, None
        root.version += 1
        self.fresh()

    def reduce_partial(self) -> None:
        """Complete a pending reduction, once for all aliases."""
        root = self.root or self
        layout = root.spec.layout
        if layout.partial:
            self.complete(start_all_reduce(root.spec.mesh, root.piece, layout.partial, layout.reduction)())

    def complete(self, total: torch.Tensor) -> None:
        """Put the root's reduced piece in the place of this rank's share."""
        self._replace_root(total, (self.root or self).spec.layout.complete, False)

    def read(self, layout: Layout) -> torch.Tensor:
        """This rank's values under `layout`. They may be shared, and must not be written."""
        if self.spec.layout.partial and not layout.partial:
            self.reduce_partial()
        spec = self.spec
        if self.lazy is not None:
            piece = self.lazy.piece(layout)
        else:
            piece = redistribute(spec.mesh, self.piece, spec.layout, layout)
        return toggled(piece, spec.form) if spec.form.conj or spec.form.neg else piece

    @property
    def is_known(self) -> bool:
        """Whether `scalar` would send nothing."""
        layout = self.peek().layout
        return layout == layout.whole or (self.shared is not None and self.shared[0] == (self.root or self).version)

    def scalar(self) -> torch.Tensor:
        """The one element, on every rank. Until the next write, asking again sends nothing."""
        if self.shared is None or self.shared[0] != (self.root or self).version:
            self.spec.mesh.require_member("reading a value")
            element = self.fresh().read(self.spec.layout.whole)
            if not self.spec.layout.splits:
                return element
            self.shared = (self.root or self).version, element
        return self.shared[1]

    def share(self, ranks: frozenset[int]) -> None:
        """Make `scalar` free of messages, on the mesh and on `ranks`."""
        mesh, layout = self.spec.mesh, self.spec.layout.whole
        element = self.fresh().read(layout) if mesh.outside else self.scalar()
        if not ranks <= mesh.reach and this_rank() in ranks | mesh.reach:
            element = start_cross_mesh(mesh, element, layout, ranks | mesh.reach, layout)()
            self.shared = (self.root or self).version, element

    def copy(self, layout: Layout) -> torch.Tensor:
        """Like `read`, in memory of its own."""
        piece = self.read(layout)
        shared = self.lazy is not None or piece.untyped_storage() is self.piece.untyped_storage()
        return piece.clone() if shared else piece

    def shares_memory_with(self, other: ShardStorage) -> bool:
        return other.lazy is None and self.piece.untyped_storage() is other.piece.untyped_storage()

    def materialize(self, wanted: Layout | None = None) -> bool:
        """Give the root storage, split so that this view is cut like `wanted` where that sends nothing.

        Returns whether anything changed.
        """
        root = self.root or self
        spec, habits = root.spec, root.spec.mesh.habits
        layout = spec.layout
        if wanted is not None and not root.escaped:
            if spec.deferred and spec.dtype.is_complex and any(split.sole for split in wanted.splits):
                layout = habits.like_spectrum(layout)
            for value in self._chain():
                wanted = value.view.geometry.pull(wanted, value.view.source.shape, grown)
            layout = layout.refined_by(habits.snapped(wanted).splits)
            if spec.deferred and not spec.loose:
                layout = habits.suggest(layout)
        if not spec.deferred and layout == spec.layout:
            return False
        self._replace_root(root.copy(layout), layout, spec.loose and not layout.splits)
        return True

    def prepare_write(self, loose: bool) -> None:
        """Call on a settled value before writing it from operands that are all `loose`, or not."""
        root = self.root or self
        unshare = root.borrowed and torch.is_grad_enabled()
        if unshare or (root.spec.loose and not loose):
            root.borrowed = root.borrowed and not unshare
            self._replace_root(
                root.piece.clone() if unshare else root.piece, root.spec.layout, root.spec.loose and loose
            )

    def defer_write(self, write: Callable[[ShardStorage], None], depth: int, loose: bool) -> None:
        """Make a write through this view a further step of the root's recipe."""
        root, views = self.root or self, [value.view for value in reversed(self._chain())]
        before, spec = root.as_lazy(), root.spec

        def compute(wanted: Layout) -> tuple[torch.Tensor, Layout]:
            copy = ShardStorage(spec_of(spec.form, wanted, spec.mesh), before.piece(wanted).clone())
            copy.escaped = True
            write(functools.reduce(ShardStorage.viewed, views, copy))
            return copy.piece, wanted

        root.spec = spec_of(spec.form, spec.layout, spec.mesh, True, loose)
        root.lazy = LazyShard(spec.mesh, spec.layout, compute, depth)
        root.version += 1

    def expose(self) -> torch.Tensor:
        """The piece itself, for the user to keep."""
        self.fresh().materialize()
        (self.root or self).escaped = True
        return self.read(self.spec.layout)

    def written(self) -> None:
        """Call after writing the piece of a fresh value."""
        root = self.root or self
        root.version += 1
        if root.escaped and not root.piece.is_inference():  # plain ops may have saved it
            torch.autograd.graph.increment_version(root.piece)
            root.count_when_used = None
        for value in self._chain():
            value.version = root.version
            if value.stamp is not None:
                value.stamp = private.write_count(root.piece)
            if value.mirror is not None:
                viewed(value.view, value.parent.spec)[0].write_back(value.mirror, value.parent.piece)

    def write(self, piece: torch.Tensor) -> None:
        """Overwrite a settled, complete value."""
        if not self.spec.idle:
            self.piece.copy_(toggled(piece, self.spec.form))
        self.written()

    def as_lazy(self) -> LazyShard:
        return self.lazy or LazyShard.snapshot(self.spec.mesh, self.piece, self.spec.layout)

    def __deepcopy__(self, memo: object) -> ShardStorage:
        """Only `async_save` copies a value apart from its tensor. It wants a snapshot on the CPU."""
        with private.below_autograd():
            spec = self.fresh().spec
            piece = self.read(spec.layout.complete).to("cpu", copy=True)
        return ShardStorage(
            spec_of(TensorMeta.contiguous(spec.shape, spec.dtype, piece.device), spec.layout.complete, spec.mesh), piece
        )
