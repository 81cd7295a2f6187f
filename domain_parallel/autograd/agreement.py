"""The check, on by default, that the ranks of a mesh agree on what counts as replicated: samples, weights, operands.

All ranks of a mesh run a parallelized forward, and a backward pass, together. Each mesh counts the two, and compares
fingerprints before passes 1, 2, 4, 8 and so on. `shard` leaves one on its result, which counts only once an op reads
that tensor, since one rank alone may call `shard`. Ops are watched only before some of the comparisons.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from .._torch import private
from ..callsite import call_site
from ..comm import transport
from ..comm.backends import backends
from ..comm.environment import compares_ranks
from ..comm.mesh import MeshInfo, is_playing
from ..devices import is_cpu
from ..dispatch import saved_specs
from ..layout.cut import Shape
from ..runtime.fingerprints import Fingerprint, Kind, blank, compare, is_unchanged, take
from ..tensor.base import ShardTensorBase
from ..tensor.storage import ShardStorage
from .functions import joins_pieces
from .grad_reducer import Reduction, reduction_of, reductions

Tensor = torch.Tensor

OPS = 4096  # watched before one comparison, at most
SHARDS = 64  # calls of `shard` that take a fingerprint, likewise
MOST_PRINTS = 512  # in one list
QUIET = range(3, 64)  # for these passes no op is watched, and on GPUs, which a comparison waits for, none is made


class _Watch:
    """One mesh's counts, which are the same on its ranks, and what this rank has seen since the last comparison."""

    def __init__(self, mesh: MeshInfo, has_model: bool) -> None:
        self.is_on_cpus, self.has_model, self.passes = is_cpu(mesh.device), has_model, Counter[str]()
        self.samples: dict[int, Fingerprint] = {}  # by the id of their site, of which each has its own
        self.weights: list[Fingerprint] = []
        self.operands: list[Fingerprint] = []
        self.draws: list[Fingerprint] = []
        self.ops_left, self.shards_left = OPS, SHARDS

    def take_all(self) -> list[list[Fingerprint]]:
        seen = [sorted(self.samples.values(), key=lambda found: found.shape), self.weights, self.operands, self.draws]
        self.samples, self.weights, self.operands, self.draws = {}, [], [], []
        self.ops_left, self.shards_left = OPS, SHARDS
        return seen

    def is_due(self, number: int) -> bool:
        return number & (number - 1) == 0 and (self.is_on_cpus or number not in QUIET)

    @property
    def is_looking(self) -> bool:
        """Whether the next pass, of a kind that the program runs, will be compared."""
        return not self.passes or any(self.is_due(count + 1) for count in self.passes.values())

    @property
    def watches_ops(self) -> bool:
        coming = [count + 1 for count in self.passes.values()] or [1]
        return self.ops_left > 0 and any(self.is_due(number) and number not in QUIET for number in coming)


class _State:
    watches_ops = False  # some mesh does. Every op reads this.
    in_op = False


state = _State()
_watches: weakref.WeakKeyDictionary[MeshInfo, _Watch] = weakref.WeakKeyDictionary()


def _applies(mesh: MeshInfo) -> bool:
    """Not in a dry run, with torch's fake process group, or in the debug mode, which compares more."""
    if len(mesh.ranks) == 1 or mesh.outside or is_playing() or private.is_tracing():
        return False
    return compares_ranks() and not transport.current.watches_ops and backends().name != "fake"


def _watch_of(mesh: MeshInfo) -> _Watch:
    if mesh not in _watches:
        _watches[mesh] = _Watch(mesh, has_model=any(watch.has_model for watch in _watches.values()))
        _update()
    return _watches[mesh]


def _update() -> None:
    state.watches_ops = any(watch.watches_ops for watch in _watches.values())


def forget() -> None:
    _watches.clear()
    _update()


def restart(module: nn.Module, mesh: MeshInfo) -> None:
    """Count from one again, for a new model, on this mesh and on those within it. All its ranks call this."""
    ranks = frozenset(mesh.ranks.values())
    for name, parameter in module.named_parameters():
        if type(parameter) is nn.Parameter:
            reduction_of(parameter).synchronised = name, ranks
    if _applies(mesh):
        _watch_of(mesh)
        for other, watch in list(_watches.items()):
            if ranks.issuperset(other.ranks.values()):
                _watches[other] = _Watch(other, has_model=True)
                _watches[other].samples = {} if watch.has_model else watch.samples
        _update()


def _unless_refilled(root: ShardStorage, whole: Fingerprint, piece: Fingerprint | None) -> Fingerprint:
    """A rank that has written its piece gives no values, but keeps the place in its list.

    Torch counts no write through NumPy, `.data` or a collective, so a piece that the user may hold is read again.
    """
    return blank(whole) if root.escaped and not is_unchanged(root.piece, piece) else whole


def note_sharded(whole: Tensor, result: ShardTensorBase) -> None:
    """Leave the fingerprint of a tensor that was given to `shard` on the storage of the result."""
    mesh = result._value.spec.mesh
    if _applies(mesh) and (watch := _watch_of(mesh)).shards_left and watch.is_looking and not private.is_profiling():
        watch.shards_left -= 1
        root = result._value.root or result._value
        found = take(whole, Kind.SAMPLE, "a tensor given to shard", call_site())
        root.origin = (root.version, take(root.piece, Kind.SAMPLE, "its piece")), found


def note_read(tensors: Iterable[Tensor]) -> None:
    """All ranks read these tensors now. Those that hold what was given to `shard` will be compared."""
    for tensor in tensors:
        if isinstance(tensor, ShardTensorBase):
            root = tensor._value.root or tensor._value
            (version, piece), found = getattr(root, "origin", ((None, None), None))
            watch = _watches.get(root.spec.mesh) if found and version == root.version else None
            if (
                found
                and watch
                and watch.is_looking
                and len(watch.samples) < MOST_PRINTS
                and id(found.site) not in watch.samples
            ):
                watch.samples[id(found.site)] = _unless_refilled(root, found, piece)


def note_draw(mesh: MeshInfo, key: int | Tensor) -> None:
    """Several ranks are about to draw the same elements of a ShardTensor, each with its own `key`.

    Along a data axis they draw for other samples, and may have other seeds, so only its first ranks are compared.
    """
    if mesh.data_axis is not None and mesh.me[mesh.data_axis]:
        return
    watch = (
        _watches.get(mesh)
        if private.graph_task() < 0 and not (private.is_profiling() or private.is_tracing())
        else None
    )
    if watch and watch.has_model and watch.watches_ops and len(watch.draws) < MOST_PRINTS:
        with private.outside_tracing():
            drawn = torch.as_tensor(key, device="cpu")
        watch.draws += filter(None, [take(drawn, Kind.OPERAND, "a random draw", call_site())])


@functools.cache
def _unread(op: private.Op) -> tuple[str, ...] | None:
    """The arguments whose values may be anything, as those of `torch.empty` are. None if the op is to be left out."""
    name = op.overloadpacket.__name__
    if op.is_view or name.startswith("new_") or name.endswith("_like"):
        return None
    if name in ("addmm", "addbmm", "baddbmm", "addmv") or "scatter" in name or name.startswith("index_"):
        return ("self",)  # it may be scaled by zero, or overwritten
    is_update = name in ("add_", "sub_", "mul_", "div_", "clamp_", "nan_to_num_")
    return () if is_update else private.maybe_written_arguments(op)


def watched(dispatch: Callable[..., Any], op: private.Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an op of the program, after noting what it reads. The ops of its rule are not the program's."""
    if state.in_op:
        return dispatch(op, args, kwargs)
    state.in_op = True
    try:
        if private.graph_task() < 0 and not private.is_tracing():
            with private.no_torch_function():
                _note_op(op, args, kwargs)
        return dispatch(op, args, kwargs)
    finally:
        state.in_op = False


def _note_op(op: private.Op, args: Any, kwargs: dict[str, Any]) -> None:
    if (unread := _unread(op)) is None:
        return
    named = private.bind(op, args, kwargs)
    leaves = [(name, leaf) for name, arg in named.items() for leaf in (arg if type(arg) in (list, tuple) else (arg,))]
    specs = (leaf._value.peek() for _, leaf in leaves if isinstance(leaf, ShardTensorBase))
    meshes = {spec.mesh for spec in specs if spec.layout != spec.layout.whole}
    watch = _watches.get(meshes.pop()) if len(meshes) == 1 else None
    if not (watch and watch.watches_ops):
        # Meshes that the program has left would otherwise keep ops watched for good.
        for other in _watches.values():
            other.ops_left -= other.ops_left > 0
        return _update()
    read = [leaf for name, leaf in leaves if isinstance(leaf, Tensor) and name not in unread]
    note_read(read)
    # Each element of a list op is an op of its own, which may have no split operand.
    if watch.has_model and "_foreach_" not in op.name() and "_fused_" not in op.name() and not private.is_profiling():
        for tensor in (tensor for tensor in read if not isinstance(tensor, ShardTensorBase)):
            _note_operand(watch, tensor)
    watch.ops_left -= 1
    if not watch.ops_left:
        _update()


def _note_operand(watch: _Watch, tensor: Tensor) -> None:
    base = private.base_of(tensor)
    if not isinstance(base, nn.Parameter):
        if len(watch.operands) < MOST_PRINTS:
            watch.operands += filter(None, [take(tensor, Kind.OPERAND, "a plain operand", call_site())])
    elif len(watch.weights) < MOST_PRINTS:
        watch.weights += filter(None, [take(base, Kind.WEIGHT, _name_of(base), call_site())])


def _synchronised(parameter: Tensor) -> tuple[str, frozenset[int]]:
    return reductions.get(parameter, Reduction()).synchronised or ("", frozenset())


def _name_of(parameter: Tensor) -> str:
    return f"the weight {name}" if (name := _synchronised(parameter)[0]) else "a weight"


def _on_pieces(ends: list[private.Node]) -> set[private.Node]:
    """These nodes and those behind them, as far as the ops of ShardTensors. Each rank may have others."""
    own = set(ends)
    for node in ends:
        for child, _ in node.next_functions:
            if child is not None and child not in own and all(spec.loose for spec in saved_specs.operands_of(child)):
                own.add(child)
                ends.append(child)
    return own


def _trained_weights(mesh: MeshInfo, nodes: Sequence[private.Node]) -> list[Tensor]:
    """The graph's leaves that `parallelize` has made equal, but for those behind a piece given to `from_local`."""
    own = _on_pieces([node for node in nodes if joins_pieces(node) or private.is_dtensors(node)])
    leaves = (private.leaf_of(node) for node in nodes if node not in own)
    ranks = {*mesh.ranks.values()}
    weights = [leaf for leaf in leaves if type(leaf) is nn.Parameter and ranks <= _synchronised(leaf)[1]]
    return [*weights[:: len(weights) // MOST_PRINTS + 1]]


def before_forward(mesh: MeshInfo, inputs: Iterable[Tensor]) -> None:
    """Count the call of a parallelized module. Compiled calls are left to their backward pass."""
    if private.graph_task() < 0 and not private.inside_compiled() and _applies(mesh):
        split = [t for t in inputs if isinstance(t, ShardTensorBase) and t._value.spec.mesh is mesh]
        split = [tensor for tensor in split if not tensor._value.spec.loose]
        note_read(split)
        _count(mesh, "forward", [tuple(tensor.shape) for tensor in split], list)


def before_backward(mesh: MeshInfo, nodes: Sequence[private.Node]) -> None:
    """Count a collective backward pass that trains something. It also covers models that no hook has seen."""
    if private.graph_task() >= 0 or not _applies(mesh):
        return
    own = _on_pieces(list(filter(joins_pieces, nodes)))
    children = (child for node in reversed(nodes) if node not in own for child, _ in node.next_functions)
    if any(isinstance(private.leaf_of(child), nn.Parameter) for child in children):
        _count(mesh, "backward", [], functools.partial(_trained_weights, mesh, nodes))


def _count(mesh: MeshInfo, kind: str, shapes: Sequence[Shape], weights: Callable[[], list[Tensor]]) -> None:
    """Count a pass. A recording repeats this at the same place, so ranks need not agree on whether they replay."""
    if recorder := private.recording():
        recorder.repeat(functools.partial(_count, mesh, kind, shapes, weights().copy))
    if not _applies(mesh) or (torch.cuda.is_initialized() and private.is_capturing_graph()):
        return
    watch = _watch_of(mesh)
    watch.has_model = True
    watch.passes[kind] += 1
    seen = watch.take_all() if watch.is_due(watch.passes[kind]) else None
    _update()
    if seen:
        samples, met, operands, draws = seen
        trained = list(filter(None, (take(weight, Kind.WEIGHT, _name_of(weight)) for weight in weights())))
        compare(mesh, shapes, [samples, met, trained, draws, operands])


# What these run differs from step to step, and is no part of the program that `capture` records.
ENTRIES = frozenset(entry.__code__ for entry in (note_sharded, note_draw, _note_op, before_forward, before_backward))
