"""The debug mode: before each op and message, the ranks compare what they are about to do."""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import math
import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from .._torch import private
from ..callsite import call_site
from ..comm import transport
from ..comm.mesh import MeshInfo
from ..dispatch import saved_specs
from ..errors import DivergenceError
from ..layout.cut import Layout
from ..runtime import watchdog
from ..runtime.desync import DesyncDetector, Group, Step, listing
from ..tensor.base import ShardTensorBase

VARIABLE = "DOMAIN_PARALLEL_DEBUG"

# A rank that waits in one of these could raise nothing, so they are steps too.
COLLECTIVES = (
    *("barrier", "all_reduce", "reduce", "broadcast", "broadcast_object_list", "all_to_all_single", "gather"),
    *("all_gather", "all_gather_object", "all_gather_into_tensor", "reduce_scatter_tensor", "destroy_process_group"),
)
BLOCK = 1 << 20  # elements


def fingerprint(tensor: torch.Tensor) -> list[float]:
    """Two sums, a sum of squares, and the relative difference that rounding explains."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    sums = torch.zeros(3, dtype=torch.float64, device=values.device)
    for at, block in enumerate(values.split(BLOCK)):
        block = block.double().nan_to_num(0.75, 1.25, -1.75)
        weights = torch.arange(len(block), dtype=torch.float64, device=block.device).add_(at * BLOCK).mul_(2.4).cos_()
        sums += torch.stack([block.sum(), block @ weights, block @ block])
    return [*sums.tolist(), torch.finfo(values.dtype).eps ** 0.75 if values.is_floating_point() else 1e-14]


def _differ(a: list[float], b: list[float]) -> bool:
    tolerance = a[3] * math.sqrt(max(a[2], b[2]))
    return any(abs(x - y) > tolerance for x, y in zip(a[:2], b[:2], strict=True))


def _judge_replicas(steps: dict[int, Step]) -> str:
    """Each step's values are, for each replicated operand, a name, the part that the rank holds, and a fingerprint."""
    for operands in zip(*(step.values for step in steps.values()), strict=False):
        first: dict[int, list[float]] = {}
        if any(_differ(first.setdefault(part, sums), sums) for _, part, sums in operands):
            texts = (
                f"{step.where}\n      sum {s[0]:.9g}, checksum {s[1]:.9g}"
                for step, (*_, s) in zip(steps.values(), operands)
            )
            return (
                f"{operands[0][0]} should be replicated, but differs between the ranks:\n"
                f"{listing(dict(zip(steps, texts, strict=True)))}\n"
                "Make it from the same seed or file on every rank, and parallelize the model. "
                "If it is each rank's own piece, wrap it with ShardTensor.from_local."
            )
    return ""


def _shown(arg: Any) -> str:
    """The same on all ranks that agree."""
    if isinstance(arg, ShardTensorBase):
        spec = arg._value.peek()
        offset = f", offset {spec.form.offset}" if spec.form.offset else ""
        return f"<{spec.layout}, {spec.dtype}{offset}>"
    if isinstance(arg, torch.Tensor):
        return f"<plain, shape {tuple(arg.shape)}, {arg.dtype}>"
    if isinstance(arg, list | tuple):
        return f"[{', '.join(map(_shown, arg))}]"
    if isinstance(arg, torch.device):
        return arg.type
    return repr(arg) if isinstance(arg, int | float | complex | str | torch.dtype | None) else type(arg).__name__


def _replica(tensor: Any) -> torch.Tensor | None:
    """The values of an operand that every rank should hold alike."""
    if not isinstance(tensor, ShardTensorBase):
        is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        return tensor if is_dense and not tensor.is_meta else None
    value, spec = tensor._value, tensor._value.peek()
    if spec.layout != spec.layout.whole or (spec.deferred and not (spec.loose and spec.layout.numel <= BLOCK)):
        return None
    return value.fresh().read(spec.layout)


class _Watcher(transport.CommHook):
    def __init__(self) -> None:
        self._detector: DesyncDetector | None = None
        self._thread, self._busy, self.is_on = threading.main_thread(), False, False

    @property
    def watches_ops(self) -> bool:
        return True

    def _is_due(self) -> bool:
        """Not within a step that is agreed, not in a dry run, and not in a thread that saves or keeps watch."""
        hook = transport.current
        while hook is not self and isinstance(hook, transport.CommHook):
            hook = hook.inner
        is_ours = threading.current_thread() is self._thread or private.graph_task() >= 0
        is_ours = is_ours and not private.is_tracing()
        return hook is self and is_ours and not self._busy and dist.is_initialized() and dist.get_world_size() > 1

    @contextlib.contextmanager
    def _agreed(self) -> Iterator[None]:
        self._busy = True
        try:
            yield
        finally:
            self._busy = False

    @property
    def detector(self) -> DesyncDetector:
        if self._detector is None or self._detector.world is not dist.group.WORLD:
            self._detector = DesyncDetector()
            atexit.unregister(self.at_exit)
            atexit.register(self.at_exit)  # again, to come before whatever ends this process group
        return self._detector

    def _meet(self, steps: Mapping[Group, Step], is_last: bool = False) -> None:
        try:
            self.detector.meet(steps, _judge_replicas if any(step.values for step in steps.values()) else None)
        except dist.DistError as error:  # the store has gone with the rank that kept it
            if not is_last:
                raise DivergenceError(f"another rank has ended, while this one is in {call_site()}") from error

    def end_of(self, what: str, is_last: bool = False) -> None:
        if self._is_due():
            self._meet({tuple(range(self.detector.size)): Step(what, f"the end of {what}")}, is_last)

    def at_exit(self) -> None:
        error = getattr(sys, "last_value", None)
        if not self.is_on or not self._is_due() or isinstance(error, DivergenceError):
            return
        try:
            if error is None:
                self.end_of("the program", is_last=True)
            else:
                with contextlib.suppress(dist.DistError):
                    self.detector.announce(f"rank {self.detector.rank} has ended with {error!r}")
        except DivergenceError as divergence:  # nothing that is raised now would change the exit status
            print(f"DivergenceError: {divergence}", file=sys.stderr, flush=True)
            watchdog.end(1)
        self.is_on, self._busy = False, True

    def _on_mesh(self, mesh: MeshInfo, key: str, detail: str, replicas: list[tuple[str, int, torch.Tensor]]) -> None:
        with private.below_autograd():
            values = [[name, part, fingerprint(tensor)] for name, part, tensor in replicas]
        self._meet({tuple(sorted(mesh.ranks.values())): Step(key, str(call_site()), detail, values)})

    def dispatch(self, run: Callable[..., Any], func: Any, args: Any, kwargs: Any) -> Any:
        """Views, and ops on replicas alone, are left out: one rank may take those by itself."""
        if func.is_view or not self._is_due():
            return run()
        with private.no_torch_function():
            specs = [
                t._value.peek() for t in private.pytree.tree_leaves((args, kwargs)) if isinstance(t, ShardTensorBase)
            ]
            meshes = {spec.mesh for spec in specs if spec.layout != spec.layout.whole}
            if is_step := len(meshes) == 1 and not (mesh := meshes.pop()).outside and len(mesh.ranks) > 1:
                named, replicas = private.bind(func, args, kwargs), []
                detail = ", ".join(_shown(arg) for arg in (*args, *(kwargs or {}).values()))
                read = [] if saved_specs.in_derivative() else sorted(named.keys() - private.written_arguments(func))
                for name in read:
                    for tensor in private.pytree.tree_leaves(named[name]):
                        if (values := _replica(tensor)) is not None:
                            replicas.append((f"the operand {name!r}, of shape {tuple(values.shape)},", 0, values))
                key = zlib.crc32(repr((str(func), detail, [spec.layout for spec in specs])).encode())
                self._on_mesh(mesh, str(key), f"on {detail}"[:400], replicas)
        with self._agreed() if is_step else contextlib.nullcontext():
            return run()

    def handed(self, mesh: MeshInfo, layout: Layout, tensor: torch.Tensor) -> None:
        if self._is_due() and layout.has_free_axis and not layout.partial and not mesh.outside:
            values = _replica(tensor)
            part, name = layout.part(layout.split_axes, mesh.me), f"the tensor of shape {layout.shape}"
            detail = f"on <{layout}, {tensor.dtype}>"
            self._on_mesh(mesh, detail, detail, [] if values is None else [(name, part, values)])
        super().handed(mesh, layout, tensor)

    def start(self, round: transport.Round) -> Any:
        if not self._is_due():
            return super().start(round)
        me, where = self.detector.rank, str(call_site())

        def sizes(messages: Any, peer: int) -> list[int]:
            return [tensor.nbytes for rank, tensor in messages if rank == peer]

        steps = {}
        if round.group:
            nbytes = sum(sizes(round.receives, transport.ALL))  # in an all-to-all, each rank has its own number
            text = round.kind if round.kind == "all_to_all" else f"{round.kind} of {nbytes:,} bytes"
            steps[tuple(sorted(round.group))] = Step(text, where, text)
        else:
            for peer in round.peers:
                out, back = sizes(round.sends, peer), sizes(round.receives, peer)
                text = f"sends {sum(out):,} bytes and expects {sum(back):,}"
                steps[min(me, peer), max(me, peer)] = Step(str((out, back) if me < peer else (back, out)), where, text)
        self._meet(steps)
        with self._agreed():
            return super().start(round)

    def collective(self, function: Callable[..., Any]) -> Callable[..., Any]:
        name, signature = f"torch.distributed.{function.__name__}", inspect.signature(function)

        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._is_due():
                named = signature.bind(*args, **kwargs).arguments
                group = named.get("group") or dist.group.WORLD
                detail = f"on {tuple(named['tensor'].shape)}" if "tensor" in named else ""
                if isinstance(group, dist.ProcessGroup):
                    step = Step(name + detail, str(call_site()._replace(op=name)), detail)
                    self._meet({tuple(sorted(dist.get_process_group_ranks(group))): step}, "destroy" in name)
            return function(*args, **kwargs)

        return watched

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        original = ShardTensorBase._public.__torch_dispatch__

        def __torch_dispatch__(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.dispatch(functools.partial(original, func, types, args, kwargs), func, args, kwargs)

        patches: list[tuple[Any, str, Any]] = [
            (dist, name, self.collective(getattr(dist, name))) for name in COLLECTIVES
        ]
        patches.append((ShardTensorBase._public, "__torch_dispatch__", classmethod(__torch_dispatch__)))
        with contextlib.ExitStack() as stack:
            for owner, name, new in patches:
                stack.callback(setattr, owner, name, vars(owner)[name])
                setattr(owner, name, new)
            stack.enter_context(transport.using(self))
            self._thread, self.is_on = threading.current_thread(), True
            stack.callback(setattr, self, "is_on", False)
            yield


_watcher = _Watcher()
_for_good = contextlib.ExitStack()


@contextlib.contextmanager
def debug() -> Iterator[None]:
    """In this block, ranks that diverge all raise a `DivergenceError`. All ranks must enter it."""
    with contextlib.nullcontext() if _watcher.is_on else _watcher.installed():
        yield
        _watcher.end_of("the debug block")


def follow_environment() -> None:
    if os.environ.get(VARIABLE, "").strip().lower() not in ("", "0", "false", "no", "off"):
        _for_good.enter_context(_watcher.installed())
        atexit.register(_watcher.at_exit)
