"""Gives a module that was built on the meta device the values that its constructor would have given it on the CPU.

The recorded calls run in their order, so they draw the same random numbers. A tensor is handed over after its last
use, and one that is not needed for a while is dropped and computed again, so only a few are whole at any time.
"""

from __future__ import annotations

import copy
import gc
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._torch import private
from .._torch.private import pytree
from ..comm import collectives
from ..comm.mesh import MeshInfo
from ..errors import LayoutError
from .meta_recording import Latest, Placeholder, Recording, Step, Storage, placeholder_of, tensors_in

Values = dict[Storage, torch.UntypedStorage]

ADVICE = (
    'After init_mesh, build, initialise and convert the module within `with torch.device("meta"):`. '
    "Or build it on the CPU."
)


def _tensor(placeholder: Placeholder, memory: torch.UntypedStorage) -> Tensor:
    form = placeholder.form
    tensor = torch.empty(0, dtype=form.dtype, device="cpu").set_(memory, form.offset, form.shape, form.strides)
    private.set_lazy_bits(tensor, form.conj, form.neg)
    return tensor


def _run(step: Step, values: Values) -> None:
    """Make the call on the CPU, and add the storages that it makes to `values`."""

    def argument(leaf: Any) -> Any:
        if isinstance(leaf, Placeholder):
            return _tensor(leaf, values[leaf.storage])
        return copy.deepcopy(leaf) if isinstance(leaf, Tensor | np.ndarray) else leaf  # a result may share its memory

    (args, kwargs), usual_dtype = pytree.tree_map(argument, step.arguments), torch.get_default_dtype()
    torch.set_default_dtype(step.default_dtype)
    try:
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            results = tensors_in(step.function(*args, **kwargs))
    finally:
        torch.set_default_dtype(usual_dtype)
    for result, placeholder in zip(results, step.results, strict=False):
        if placeholder is None:
            continue
        form, storage, memory = placeholder.form, placeholder.storage, result.untyped_storage()
        if (result.shape, result.dtype) != (form.shape, form.dtype):
            raise LayoutError(f"{step.function} gives another result on the CPU than on the meta device. {ADVICE}")
        is_alike = (result.stride(), result.storage_offset(), memory.nbytes()) == (form.strides, 0, storage.nbytes)
        is_alike = is_alike and not (form.offset or form.conj or form.neg or result.is_conj() or result.is_neg())
        if is_alike and storage not in values and not any(memory is values[read] for read in step.reads):
            values[storage] = memory
        else:
            memory = values.setdefault(storage, torch.UntypedStorage(storage.nbytes, device="cpu"))
            _tensor(placeholder, memory).copy_(result)


def _last_uses(steps: Sequence[Step]) -> dict[Storage, Step]:
    return {storage: step for step in steps for storage in (*step.reads, *step.writes)}


def _recomputed(storage: Storage, steps: Sequence[Step], states: dict[Step, Tensor]) -> torch.UntypedStorage:
    """Run again those of the steps on which a storage depends, each from the generator's state that it had."""
    needed, chosen, values = {storage}, [], Values()
    for step in reversed(steps):
        if not needed.isdisjoint(step.writes):
            needed.update(step.reads)
            chosen.append(step)
    last_uses = _last_uses(chosen[::-1])
    with torch.random.fork_rng(devices=[]):
        for step in reversed(chosen):
            if step in states:
                torch.set_rng_state(states[step])
            _run(step, values)
            values = {kept: memory for kept, memory in values.items() if kept is storage or last_uses[kept] is not step}
    return values[storage]


def _replayed(steps: Sequence[Step], wanted: Collection[Storage]) -> Iterator[tuple[Storage, torch.UntypedStorage]]:
    """Run all steps, and yield each wanted storage after its last use.

    Beside a step's operands, the latest storages are kept, up to the size of the largest.
    """
    last_uses, values, states = _last_uses(steps), Values(), dict[Step, Tensor]()
    room = max(storage.nbytes for storage in last_uses)
    for at, step in enumerate(steps):
        idle = [storage for storage in values if storage not in step.reads]
        while sum(storage.nbytes for storage in idle) > room:
            del values[idle.pop(0)]
        for storage in step.reads:
            values[storage] = values.pop(storage) if storage in values else _recomputed(storage, steps[:at], states)
        state = torch.get_rng_state()
        _run(step, values)
        if not torch.equal(state, torch.get_rng_state()):
            states[step] = state
        for storage in dict.fromkeys((*step.reads, *step.writes)):
            if last_uses[storage] is step and storage in wanted:
                yield storage, values.pop(storage)
            elif last_uses[storage] is step:
                del values[storage]


def _reachable(module: nn.Module) -> Iterator[object]:
    """All that a module holds, also in containers, other objects and closures."""
    seen, queue = {id(module)}, list[object]([module])
    for found in queue:
        yield found
        if isinstance(found, types.FunctionType):
            inner: Sequence[object] = [found.__closure__, found.__defaults__]
        else:
            inner = [] if isinstance(found, type | types.ModuleType | types.FrameType) else gc.get_referents(found)
        for other in inner:
            if id(other) not in seen:
                seen.add(id(other))
                queue.append(other)


def meta_tensors(module: nn.Module) -> list[Tensor]:
    """Find a module's tensors on the meta device, if a parameter or a buffer is one. Raise unless all can be filled."""
    state = (*module.named_parameters(), *module.named_buffers())
    if not (names := {tensor: name for name, tensor in state if tensor.is_meta}):
        return []
    for found in _reachable(module):
        if type(found) is torch.device and found.type == "meta":
            raise LayoutError("the module has kept the meta device in an attribute. Build it on the CPU.")
        if issubclass(type(found), Tensor) and found.is_meta:  # type: ignore[attr-defined]
            names.setdefault(found, "a tensor among the module's attributes")  # type: ignore[arg-type]
    problems: dict[Recording, str | None] = {}
    for tensor, name in names.items():
        if nn.parameter.is_lazy(tensor):
            raise LayoutError(f"{name} has no values yet. Initialise the module first.")
        if not (placeholder := placeholder_of(tensor)):
            raise LayoutError(f"{name} has no values yet, and nothing is known of how it was made. {ADVICE}")
        if (recording := placeholder.storage.recording) not in problems:
            problems[recording] = recording.problem
        if problems[recording]:
            raise LayoutError(f"{name} has no values yet, and its constructor {problems[recording]}. {ADVICE}")
    return list(names)


def _first_state(recording: Recording, warns: bool) -> Tensor:
    """The generator's state that the block's draws start from."""
    if Latest.end.is_reseeded:  # since the last block, which can only be meant for this
        return torch.get_rng_state()
    if recording.follows is None:
        return recording.start
    if recording.follows.replayed is None and warns:
        warnings.warn(
            "an earlier block on the meta device has not been initialised, so this module gets that block's random "
            "draws. Parallelize the modules in their order, or call torch.manual_seed before each block.",
            stacklevel=5,
        )
    return recording.start if recording.follows.replayed is None else recording.follows.replayed


def initialise(tensors: Sequence[Tensor], mesh: MeshInfo | None, keep: Callable[[Tensor, Tensor], None]) -> None:
    """Call `keep(tensor, values)` for each of these tensors, with the values of the mesh's first rank.

    The first draws of a block move the generator on. Other modules of the same block then get the draws that are
    theirs, whatever has happened to the generator since.
    """
    wanted: dict[Recording, dict[Storage, list[tuple[Tensor, Placeholder]]]] = defaultdict(lambda: defaultdict(list))
    for tensor in tensors:
        placeholder = placeholder_of(tensor)
        assert placeholder is not None
        wanted[placeholder.storage.recording][placeholder.storage].append((tensor, placeholder))
        if not tensor.is_leaf or private.is_view(tensor):  # it holds on to others, which are about to be replaced
            private.swap_values(tensor, tensor.detach())
    for recording, storages in sorted(wanted.items(), key=lambda item: item[0].serial):
        with torch.random.fork_rng(devices=[], enabled=recording.first_state is not None):
            if recording.first_state is None:
                recording.first_state = _first_state(recording, warns=mesh is not None and not any(mesh.me))
            torch.set_rng_state(recording.first_state)
            for storage, memory in _replayed(recording.steps, storages):
                if mesh is not None:
                    collectives.broadcast(mesh, [torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory)])
                for tensor, placeholder in storages[storage]:
                    keep(tensor, _tensor(placeholder, memory))
                del memory
            recording.ending.replayed = torch.get_rng_state()


def fill(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor on the meta device these values, in place, so that optimizers and ties follow."""
    private.swap_values(tensor, values.requires_grad_(tensor.requires_grad))
