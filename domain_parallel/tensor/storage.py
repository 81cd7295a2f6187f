"""The data behind a ShardTensor, shared between aliases.

A root owns a piece and counts its writes. A view remembers how it was taken from its parent, and takes itself
again when the root has been written, reduced or recut since. Whether that sends anything depends on layouts alone.

Every write is `begin_write`, a kernel on a piece, and `end_write`.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._torch import private
from ..callsite import call_site
from ..comm import collectives
from ..comm.mesh import MeshInfo, this_rank
from ..comm.redistribute import redistribute, reduce_scatter, start_cross_mesh
from ..comm.reductions import start_all_reduce
from ..errors import LayoutError
from ..layout.cut import Layout
from ..layout.hints import NO_HINTS, Hints
from ..layout.recut import grown
from .lazy import LazyShard, Memo, Recipe
from .spec import Spec, TensorMeta, may_overlap, plain_spec, spec_of
from .view_plan import View, viewed

USED = -1  # the count of a piece that a tracked op has used, and that the user does not hold yet


def toggled(piece: torch.Tensor, form: TensorMeta) -> torch.Tensor:
    """Map stored values to logical ones, and back. Pieces never carry the lazy conjugate and negative bits."""
    if form.conj:
        piece = piece.conj_physical()
    return piece.neg() if form.neg else piece


class ShardStorage:
    """A root, or a view of one. `spec` and `version` change only in ops that all ranks run together."""

    __slots__ = (
        *("spec", "piece", "version", "root", "shared", "last_scattered"),
        *("lazy", "memo", "keeps_layout", "borrowed", "escaped", "count_when_used", "reshaped", "patterns"),  # of roots
        *("parent", "view", "mirror", "stamp"),  # of views
        *("origin", "is_weight"),  # of some roots
    )

    patterns: object  # of a root that has served as an index: see `dispatch.index_cache`
    origin: tuple[Any, Any]  # of what `shard` has made: its writes then, and a fingerprint. See `autograd.agreement`.
    is_weight: bool  # of what `parallelize` has split, which data-parallel replicas share
    parent: ShardStorage
    view: View
    mirror: torch.Tensor | None  # the copy of the parent that the piece is an alias of, if a copy was needed
    stamp: int | None  # torch's count of writes to the root's piece, when such a copy was made

    def __init__(self, spec: Spec, piece: torch.Tensor | None, lazy: LazyShard | None = None) -> None:
        self.spec = spec
        self.piece: torch.Tensor = piece  # type: ignore[assignment]  # None only while the spec is deferred
        self.lazy = lazy
        if lazy is not None:
            self.memo: Memo | None = lazy.hold()
        self.version = 0
        self.keeps_layout = False  # the user chose its placements, so no write may cut what they replicate
        self.borrowed = False  # the piece is that of a tensor in the autograd graph, which a write would go behind
        self.escaped = False  # the user may hold the piece. Ranks differ in this, so it must decide no message.
        self.count_when_used: int | None = None  # torch's count of writes to such a piece, at its last tracked op
        self.reshaped = False  # a tensor in this memory has changed its shape or strides in place
        self.shared: tuple[int, torch.Tensor] | None = None
        self.last_scattered: tuple[ShardStorage, int] | None = None  # see `scattered`
        self.root: ShardStorage | None = None

    @staticmethod
    def plain(tensor: torch.Tensor, mesh: MeshInfo) -> ShardStorage:
        """A plain tensor, as a replica."""
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.clone()
        strides = tensor.stride() if tensor.layout is torch.strided else (0,) * tensor.ndim
        return ShardStorage(plain_spec(tensor.shape, strides, tensor.dtype, tensor.device, mesh), tensor)

    @property
    def holds_weight(self) -> bool:
        return getattr(self.root or self, "is_weight", False)

    # Views

    def viewed(self, view: View) -> ShardStorage:
        """Take a view. One that leads back to an ancestor is that ancestor, so a loop of views does not pile up."""
        ancestor = self
        while ancestor.spec.form != view.form:
            if ancestor.root is None:
                child = ShardStorage(self.spec, None)
                child.root, child.parent, child.view = ancestor, self, view
                child._take()
                return child
            ancestor = ancestor.parent
        return ancestor

    def _take(self) -> None:
        parent = self.parent
        plan, self.spec = viewed(self.view, parent.spec)
        self.version = parent.version
        self.mirror = self.stamp = None
        if not parent.spec.deferred:
            self.piece, self.mirror = plan.take(parent.piece)
            if self.mirror is not None or (parent.root is not None and parent.stamp is not None):
                self.stamp = private.write_count((parent.root or parent).piece)

    def _chain(self) -> list[ShardStorage]:
        """This view and its ancestors, without the root."""
        chain, value = [], self
        while value.root is not None:
            chain.append(value)
            value = value.parent
        return chain

    def retaken(self, root: ShardStorage) -> ShardStorage:
        """The same view of another root."""
        return functools.reduce(ShardStorage.viewed, self.views, root)

    @property
    def views(self) -> list[View]:
        """Those that lead from the root to this."""
        return [value.view for value in reversed(self._chain())]

    @property
    def is_plain_piece(self) -> bool:
        """Whether the root's piece is all that there is to it: nothing is deferred, or kept from a message."""
        root = self.root or self
        is_copy = self.root is not None and self.stamp is not None
        return not (root.spec.deferred or is_copy or self.shared or root.last_scattered)

    def overlaps(self, other: ShardStorage) -> bool:
        """Whether the two may have an element in common, at different indices. All ranks find the same."""
        return (self.root or self) is (other.root or other) and may_overlap(self.spec.form, other.spec.form)

    def fresh(self) -> ShardStorage:
        """Bring a view up to date with its root."""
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

    # Reading

    def read(self, layout: Layout) -> torch.Tensor:
        """This rank's values under `layout`. They may be shared, and must not be written."""
        if self.spec.layout.partial and not layout.partial:
            if scattered := self.scattered(layout):
                return scattered.read(layout)
            self.reduce_partial()
        spec = self.spec
        if spec.deferred:
            piece = self.as_lazy().piece(layout)
        else:
            piece = redistribute(spec.mesh, self.piece, spec.layout, layout)
        return toggled(piece, spec.form) if spec.form.conj or spec.form.neg else piece

    def scattered(self, wanted: Layout) -> ShardStorage | None:
        """A large pending sum, reduce-scattered if it is `wanted` with a cut over the axes of the sum; else None.

        The root stays pending, so that its placements do not depend on its readers, and keeps the piece for the next.
        """
        root = self.root or self
        spec, source = root.spec, root.spec.layout
        if not source.partial or source.reduction != "sum":
            return None
        if source.largest_numel * spec.dtype.itemsize <= collectives.DIRECT_BYTES:
            return None
        for value in self._chain():
            wanted = value.view.geometry.pull(wanted, value.view.source.shape, grown)
        cuts = (split for split in wanted.splits if not split.sole and {*split.axes} <= {*source.partial})
        if (target := source.complete.refined_by(cuts)) == source.complete:
            return None
        kept, stamp = root.last_scattered or (None, None)
        if kept is None or root.keeps_layout:  # the user may write a share that they gave
            piece = reduce_scatter(spec.mesh, root.piece, source.complete, target)
            if others := tuple(axis for axis in source.partial if axis not in target.split_axes):
                piece = start_all_reduce(spec.mesh, piece, others, may_overwrite=True)()
            kept = ShardStorage(spec_of(spec.form, target, spec.mesh, hints=spec.hints), piece.to(spec.dtype))
            root.last_scattered = kept, private.write_count(root.piece)
        elif stamp != private.write_count(root.piece):
            raise LayoutError(
                f"a share of this pending sum ({source}) has been written through to_local() since the sum was last "
                "used, which the other ranks cannot know. Write through the ShardTensor."
            )
        return self.retaken(kept)

    def copy(self, layout: Layout) -> torch.Tensor:
        """Like `read`, in memory of its own."""
        piece = self.read(layout)
        is_scattered = self.spec.layout.partial and not layout.partial
        shared = self.spec.deferred or is_scattered or piece.untyped_storage() is self.piece.untyped_storage()
        return piece.clone() if shared else piece

    def as_lazy(self) -> LazyShard:
        """The present values, as a node that later writes do not change."""
        root = self.root or self
        if root.lazy is None:
            return LazyShard.snapshot(self.spec, self.piece)
        lazy = root.lazy
        if root.piece is not None:  # the user holds it, and may have written it
            lazy = LazyShard.snapshot(root.spec, root.piece, lazy.size)
        for value in reversed(self._chain()):
            lazy = lazy.viewed(value.view, value.spec.layout)
        return lazy

    def expose(self) -> torch.Tensor:
        """The piece itself, for the user to keep. It changes no spec, and sends only for a view that moves data."""
        root, spec = self.root or self, self.fresh().spec
        if root.piece is None:
            root.piece = root.copy(root.spec.layout)
        root.escaped = True
        if root.count_when_used == USED:
            root.count_when_used = private.write_count(root.piece)
        if not spec.deferred:
            return self.read(spec.layout).to(spec.dtype)
        stored = ShardStorage(spec_of(root.spec.form, root.spec.layout, spec.mesh), root.piece)
        return self.retaken(stored).read(spec.layout)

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

    # Changing the root

    def _replace_root(self, piece: torch.Tensor, layout: Layout, loose: bool, hints: Hints = NO_HINTS) -> None:
        root = self.root or self
        hints = Hints.merged((root.spec.hints, hints))
        root.spec = spec_of(root.spec.form, layout, root.spec.mesh, False, loose, hints)
        root.piece, root.lazy, root.memo, root.count_when_used = piece, None, None, None
        root.last_scattered = None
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
        spec = (self.root or self).spec
        self._replace_root(total if total.dtype is spec.dtype else total.to(spec.dtype), spec.layout.complete, False)

    def materialize(self, wanted: Layout | None = None, hints: Hints = NO_HINTS) -> bool:
        """Give the root storage, split so that this view is cut like `wanted` where that sends nothing.

        `hints` are those of the tensors that `wanted` comes from. Returns whether the spec has changed.
        """
        root = self.root or self
        spec, layout, hints = root.spec, root.spec.layout, Hints.merged((root.spec.hints, hints))
        if wanted is not None and not root.keeps_layout:
            if spec.deferred and spec.dtype.is_complex and any(split.sole for split in wanted.splits):
                layout = hints.like_spectrum(layout)
            for value in self._chain():
                wanted = value.view.geometry.pull(wanted, value.view.source.shape, grown)
            layout = layout.refined_by(hints.snapped(wanted).splits)
            if spec.deferred and not spec.loose:
                layout = hints.suggest(layout)
        if not spec.deferred and layout == spec.layout:
            return False
        stays = layout == spec.layout and root.piece is not None
        handed_out = weakref.ref(root.piece.untyped_storage()) if root.escaped and not stays else None
        self._replace_root(root.piece if stays else root.copy(layout), layout, spec.loose and not layout.splits, hints)
        if handed_out and handed_out() is not None:
            warnings.warn(
                f"{call_site()} gives a tensor a new cut ({layout}), so what to_local() or numpy() returned for it "
                "earlier no longer shares its memory. Ask for it again after the write, or keep a copy.",
                stacklevel=1,
            )
        return True

    # Writing

    def begin_write(self, loose: bool, wanted: Layout | None = None, hints: Hints = NO_HINTS) -> bool:
        """Make the piece fit to be written, from operands that are all `loose` or not.

        `wanted` and `hints` are those of `materialize`. Returns whether the layout or the storage is another now.
        """
        root = self.root or self
        if changed := bool(root.spec.layout.partial):
            self.reduce_partial()
        if wanted is not None or root.spec.deferred:
            changed = self.materialize(wanted, hints) or changed
        unshare = root.borrowed and torch.is_grad_enabled()
        if unshare or (root.spec.loose and not loose):
            root.borrowed = root.borrowed and not unshare
            piece = root.piece.clone() if unshare else root.piece
            self._replace_root(piece, root.spec.layout, root.spec.loose and loose)
        return changed

    def end_write(self, piece: torch.Tensor, layout: Layout | None = None) -> None:
        """Take `piece` as the new values, and tell all aliases. It is the own piece, or else one under `layout`."""
        root, spec = self.root or self, self.spec
        if piece is not self.piece:
            piece = redistribute(spec.mesh, piece, layout or spec.layout, spec.layout)
            if not spec.idle:
                self.piece.copy_(toggled(piece, spec.form))
        root.count_write()
        for value in self._chain():
            value.version = root.version
            if value.stamp is not None:
                value.stamp = private.write_count(root.piece)
            if value.mirror is not None:
                viewed(value.view, value.parent.spec)[0].write_back(value.mirror, value.parent.piece)

    def count_write(self) -> None:
        self.version += 1
        self.count_when_used = None
        if self.escaped and not self.piece.is_inference():  # plain ops may have saved it
            torch.autograd.graph.increment_version(self.piece)

    def defer_write(self, recipe_for: Callable[[Layout], Recipe], sources: Sequence[LazyShard], loose: bool) -> None:
        """Make a write through this view a further node of the deferred root's graph.

        `recipe_for` takes the view's layout. Its recipe writes the view's piece from those of `sources`.
        """
        root, views = self.root or self, self.views
        spec = root.spec

        def root_recipe_for(wanted: Layout) -> Recipe:
            stored = spec_of(spec.form, wanted, spec.mesh)
            recipe = recipe_for(functools.reduce(lambda of, view: viewed(view, of)[1], views, stored).layout)

            def run(before: torch.Tensor, *pieces: torch.Tensor) -> torch.Tensor:
                copy = ShardStorage(stored, before.clone())
                view = functools.reduce(ShardStorage.viewed, views, copy)
                view.end_write(recipe.run(view.read(recipe.layout), *pieces), recipe.layout)
                return copy.piece

            return Recipe([wanted, *recipe.inputs], run, wanted)

        root.lazy = LazyShard(spec.mesh, spec.layout, root_recipe_for, [root.as_lazy(), *sources])
        root.memo = root.lazy.hold()
        root.spec = spec_of(spec.form, spec.layout, spec.mesh, True, loose, spec.hints)
        if root.piece is not None:
            root.piece.copy_(root.lazy.piece(spec.layout))
        root.count_write()

    # Copies

    def cloned_root(self) -> ShardStorage:
        """A new root with the same values as this one's. It sends nothing."""
        root = self.root or self
        if root.spec.deferred:
            return ShardStorage(root.spec, None, root.as_lazy())
        return ShardStorage(root.spec, root.piece.clone())

    def __deepcopy__(self, memo: object) -> ShardStorage:
        """A snapshot on the CPU. Only `async_save` copies a storage apart from its tensor."""
        with private.below_autograd():
            spec = self.fresh().spec
            piece = self.read(spec.layout.complete).to("cpu", copy=True)
        form = TensorMeta.contiguous(spec.shape, spec.dtype, piece.device)
        return ShardStorage(spec_of(form, spec.layout.complete, spec.mesh), piece)
