"""Tensors that are not computed until it is known which piece a rank needs.

An op whose result would be large and replicated, such as `torch.zeros(shape)`, an outer product of coordinates
or an inverse DFT of a few modes, has no cut to inherit. Its result takes the cut of what it later meets.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..comm.mesh import MeshInfo
from ..comm.redistribute import redistribute
from ..comm.transport import Work
from ..layout.cut import Layout
from ..layout.views import Lattice
from .spec import Spec
from .view_plan import View, view_plan

MAX_DEPTH = 512  # a deeper graph is computed whole: it is a loop that may never meet a cut
SLICE_DEPTH = 32  # what a slice counts for, since each shift of a stencil asks all earlier steps for one more cut
MOST_COPIES = 4  # a graph holds copies of plain operands of up to so many times the size of its largest result
KEPT_PIECES = 3


class Recipe(NamedTuple):
    """How to compute a lazy tensor's piece for one cut."""

    inputs: Sequence[Layout]  # of its operands
    run: Callable[..., torch.Tensor]  # takes their pieces
    layout: Layout  # of the result: the one asked for, or a coarser one


class GraphSize(NamedTuple):
    """How much a node has behind it. Only global shapes count, so all ranks find the same."""

    depth: int = 0
    largest: int = 0  # elements of a result
    held: int = 0  # elements copied from stored operands, along the path with most
    copied: int = 0  # elements that the node itself is such a copy of

    @staticmethod
    def after(operands: Sequence[LazyShard], layout: Layout, depth: int = 1) -> GraphSize:
        """That of a node that adds `depth` to that of its operands."""
        depths, largest, held, copied = zip(GraphSize(), *(operand.size for operand in operands))
        return GraphSize(depth + max(depths), max(layout.numel, *largest), max(held) + sum(copied))


class Memo(dict[Layout, tuple[torch.Tensor, Layout]]):
    """The pieces of a lazy tensor that have been computed, with their layouts, by the layout that was asked for."""


Request = tuple["LazyShard", Layout]

_refined = functools.lru_cache(maxsize=4096)(Layout.refined_by)
_serials = itertools.count()


@functools.lru_cache(maxsize=4096)
def _source_for(view: View, source: Layout, wanted: Layout) -> Layout:
    return source.refined_by(view.geometry.pull(wanted, source.shape).splits)


class LazyShard:
    """A node in a graph of deferred ops. It is immutable: what it reads cannot be written later.

    Its pieces are kept only while it can be asked again: by a tensor, or by a node that has yet to be computed. So
    they live as long as the tensor would in one process.
    """

    def __init__(
        self,
        mesh: MeshInfo,
        layout: Layout,
        recipe_for: Callable[[Layout], Recipe],
        operands: Sequence[LazyShard] = (),
        depth: int = 1,
    ) -> None:
        """`recipe_for` takes a refinement of `layout`. `depth` is what this node adds to that of its operands."""
        self.mesh, self.layout, self.serial = mesh, layout, next(_serials)
        self.size = GraphSize.after(operands, layout, depth)
        self._recipe_for, self._operands = recipe_for, operands
        self._memo: Callable[[], Memo | None] = lambda: None
        self._held = [operand.hold() for operand in operands]

    def hold(self) -> Memo:
        """Keep this node's pieces for as long as the result lives."""
        if (memo := self._memo()) is None:
            self._memo = weakref.ref(memo := Memo())
        return memo

    def _request(self, layout: Layout) -> Request:
        return self, _refined(self.layout, layout.splits)

    def _sources(self, recipe: Recipe) -> list[Request]:
        return list(map(LazyShard._request, self._operands, recipe.inputs))

    def requests(self, layout: Layout) -> list[Request]:
        """What computing its piece under `layout` would ask of each node behind it."""
        requests = [self._request(layout)]
        for node, wanted in requests:
            requests += [source for source in node._sources(node._recipe_for(wanted)) if source not in requests]
        return requests

    def piece(self, layout: Layout) -> torch.Tensor:
        """This rank's values under `layout`. They are shared with later calls and must not be written.

        The missing nodes run in the order in which they were made, and each result is freed after its last use.
        """
        found: dict[Request, tuple[torch.Tensor, Layout]] = {}
        recipes: dict[Request, Recipe] = {}
        requests, rounds = [self._request(layout)], Work.started
        for request in requests:
            node, wanted = request
            if (memo := node._memo()) and wanted in memo:
                found[request] = memo[wanted]
            elif request not in recipes:
                recipes[request] = node._recipe_for(wanted)
                requests += node._sources(recipes[request])
        uses = Counter(requests)

        def take(request: Request, layout: Layout) -> torch.Tensor:
            uses[request] -= 1
            return redistribute(self.mesh, *(found[request] if uses[request] else found.pop(request)), layout)

        for request, recipe in sorted(recipes.items(), key=lambda item: item[0][0].serial):
            node, wanted = request
            found[request] = recipe.run(*map(take, node._sources(recipe), recipe.inputs)), recipe.layout
            node._held = []
            # What took a message is computed anew each time, since a memo's life differs between ranks.
            if (memo := node._memo()) is not None and Work.started == rounds:
                if len(memo) == KEPT_PIECES:
                    del memo[next(iter(memo))]
                memo[wanted] = found[request]
        return take(requests[0], layout)

    def viewed(self, view: View, layout: Layout) -> LazyShard:
        def recipe_for(wanted: Layout) -> Recipe:
            source = _source_for(view, self.layout, wanted)
            plan = view_plan(view, source, self.mesh)
            return Recipe([source], lambda piece: plan.take(piece)[0], plan.result)

        shifts = isinstance(view.geometry, Lattice) and any(view.geometry.starts)
        return LazyShard(self.mesh, layout, recipe_for, [self], SLICE_DEPTH if shifts else 1)

    @staticmethod
    def of(mesh: MeshInfo, piece: torch.Tensor, layout: Layout) -> LazyShard:
        """A leaf for values that nobody writes."""
        return LazyShard(mesh, layout, lambda wanted: Recipe((), lambda: piece, layout))

    @staticmethod
    def snapshot(spec: Spec, piece: torch.Tensor, size: GraphSize | None = None) -> LazyShard:
        """A leaf for a copy of the values. It may stand for a graph of `size`."""
        compact = piece[tuple(slice(None) if stride else slice(1) for stride in piece.stride())]
        leaf = LazyShard.of(spec.mesh, compact.detach().clone().expand(piece.shape), spec.layout)
        leaf.size = size or GraphSize(copied=spec.form.stored)
        return leaf
