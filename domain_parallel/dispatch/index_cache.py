"""Exchange patterns, kept for as long as they hold.

All ranks must find a pattern, or all miss it. So a split index keeps its patterns on its root, which every view of it
reaches, under the root's count of writes; a replicated one is known by its values. Neither addresses nor the
lifetimes of objects play a part.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch

from .._torch import private
from ..comm.index_exchange import IndexExchange
from ..comm.mesh import MeshInfo
from ..comm.reductions import start_all_reduce
from ..errors import LayoutError
from ..tensor.storage import ShardStorage
from . import saved_specs

MAX_PATTERNS = 64  # for one index
MAX_COPIES = 8  # together they have at most this many times the entries of the largest, or of the index itself
CHANGING = "what it sends depends on an index that is new in each call"


@dataclass(eq=False)
class _Kept:
    key: Hashable
    pattern: IndexExchange
    replicas: list[torch.Tensor]  # copies of the replicated indices
    watched: list[torch.Tensor]  # copies of the other indices' pieces, if any user holds one
    stamps: list[int]  # torch's counts of writes to those pieces


@dataclass
class _Cache:
    version: int = 0
    serial: int = field(default_factory=itertools.count().__next__)
    kept: list[_Kept] = field(default_factory=list)  # the last used first

    def use(self, kept: _Kept, entries: int) -> None:
        """Put a pattern first, and drop those for which there is no room beside an index of so many entries."""
        self.kept[:] = [kept, *(other for other in self.kept if other is not kept)]
        sizes = [other.pattern.entries.numel for other in self.kept]
        room = MAX_COPIES * max(*sizes, entries)
        del self.kept[min(sum(total <= room for total in itertools.accumulate(sizes)), MAX_PATTERNS) :]


_caches: weakref.WeakKeyDictionary[MeshInfo, _Cache] = weakref.WeakKeyDictionary()  # for replicated indices


def _cache_of(root: ShardStorage) -> _Cache:
    cache = getattr(root, "patterns", None)
    if cache is None or cache.version != root.version:
        cache = root.patterns = _Cache(root.version)
    return cache


def _same(copies: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> bool:
    return all(map(torch.equal, copies, tensors))


def _stamps(split: Sequence[ShardStorage]) -> list[int]:
    return [private.write_count((value.root or value).piece) for value in split]


def _holds(kept: _Kept, split: Sequence[ShardStorage], mesh: MeshInfo) -> bool:
    """Whether the index is unchanged. A piece that the user holds can be written by one rank, unseen by the others."""
    if saved_specs.in_derivative():  # autograd has checked that it was not written
        return True
    if kept.pattern.flag:
        if recorder := private.recording():
            recorder.refuse("you hold the piece of an index, so the ranks compare its values. Use a clone of the index")
        same = torch.tensor(_same(kept.watched, [value.piece for value in split]), device=mesh.device)
        return bool(start_all_reduce(mesh, same, kept.pattern.entries.split_axes, "min")())
    if kept.stamps != _stamps(split):
        raise LayoutError(
            f"an index ({split[0].spec.layout}) has been written through to_local() since it was last used, which the "
            "other ranks cannot know. Write through the ShardTensor, or call to_local() before the index's first use."
        )
    return True


def remembered(
    mesh: MeshInfo, indices: Sequence[ShardStorage], key: Hashable, build: Callable[[bool], IndexExchange]
) -> IndexExchange:
    """The pattern of `indices` for what `key` describes. `build` makes a new one, and gives it its flag."""
    for value in indices:
        value.fresh().reduce_partial()
    split = [value for value in indices if value.fresh().spec.layout.splits]
    replicas = [value.read(value.spec.layout) for value in indices if not value.spec.layout.splits]
    caches = [_cache_of(value.root or value) if value in split else None for value in indices]
    key = key, *((cache and cache.serial, value.spec.form) for cache, value in zip(caches, indices))
    cache = next(filter(None, caches), None) or _caches.setdefault(mesh, _Cache())
    stored = [value for value in split if not value.spec.deferred]

    with private.outside_tracing() if private.recording() else contextlib.nullcontext():
        kept = next((kept for kept in cache.kept if kept.key == key and _same(kept.replicas, replicas)), None)
    if kept is None or not _holds(kept, stored, mesh):
        if recorder := private.recording():
            recorder.refuse(CHANGING)
        cache.kept[:] = [other for other in cache.kept if other is not kept]
        pattern = build(any((value.root or value).escaped for value in stored))
        watched = [value.piece.clone() for value in stored if pattern.flag]
        kept = _Kept(key, pattern, [replica.clone() for replica in replicas], watched, _stamps(stored))
    entries = max(((value.root or value).spec.layout.numel for value in split[:1]), default=0)
    use = functools.partial(cache.use, kept, entries)
    use()

    def holds() -> bool:
        is_kept = kept in cache.kept and all(_cache_of(v.root or v) is own for v, own in zip(indices, caches) if own)
        return is_kept and kept.stamps == _stamps(stored) and _same(kept.replicas, replicas)

    if recorder := private.recording():
        if not all(value.is_plain_piece for value in indices):
            recorder.refuse(CHANGING)
        recorder.assume([(value.root or value).piece for value in indices], holds, use)
    return kept.pattern
