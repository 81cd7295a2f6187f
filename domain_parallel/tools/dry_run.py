"""One rank's training step on fake tensors: the real rules run, and their messages go nowhere."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .. import devices, errors
from .._torch import private
from ..api.module_state import owners
from ..autograd.grad_reducer import REDUCES
from ..callsite import CallSite, call_site
from ..comm import transport
from ..comm.mesh import mesh_info, playing
from ..dispatch import saved_specs
from ..dispatch.fallback import layout_like
from ..dispatch.registry import Args, Call, Kwargs
from ..layout.cut import Layout, Split
from ..layout.indexing import covering
from ..tensor.base import ShardTensorBase, mesh_of_op, value_of, wrap_piece
from ..tensor.spec import Spec, TensorMeta
from . import fake_tensor
from .hardware import Hardware
from .timeline import Reading, Timeline
from .wholes import Whole

# What is not a module has a name that no module can have.
BEFORE, LOSS, GRADIENTS, UPDATE = ".before", ".loss", ".parameter gradients", ".update"
LONG_OP = 256  # kernels
MOST_MEMORY = 1 << 50  # stands for a device without a limit

Tensors = Sequence[torch.Tensor]

# Makes the model and its inputs on a mesh, with fake tensors. Returns the model and a function that takes one step.
Stage = Callable[[DeviceMesh], tuple[nn.Module, Callable[[], Any]]]


class Counts(NamedTuple):
    bytes: int = 0  # sent
    messages: int = 0
    received: int = 0  # bytes
    launches: int = 0


@dataclass(kw_only=True)
class Tally:
    """`Counts` that are added to."""

    bytes: int = 0
    messages: int = 0
    received: int = 0
    launches: int = 0

    @property
    def counts(self) -> Counts:
        return Counts(self.bytes, self.messages, self.received, self.launches)

    def add(self, counts: Counts) -> None:
        self.bytes += counts.bytes
        self.messages += counts.messages
        self.received += counts.received
        self.launches += counts.launches


@dataclass
class Account(Tally):
    """One module's own part, without that of its children."""

    kept: int = 0  # bytes that its forward pass leaves for the backward pass
    output: Spec | None = None  # the largest


@dataclass
class Play(Tally):
    """What one rank does in a step."""

    rank: int
    device: str = "cuda"  # whose kernels and choices were played
    network_bytes: int = 0  # that pass through its link to other nodes, with what collectives pass on
    resting_bytes: int = 0  # held between steps: weights, optimizer state and inputs
    peak_bytes: int = 0  # those included
    seconds: float = 0  # predicted
    host_seconds: float = 0
    device_seconds: float = 0
    waiting_seconds: float = 0  # the part of the device's time in which it waits for messages
    accounts: dict[str, Account] = field(default_factory=lambda: defaultdict(Account), repr=False)
    gathers: list[tuple[str, errors.Gather]] = field(default_factory=list, repr=False)  # each with its module
    by_op: Counter[str] = field(default_factory=Counter, repr=False)  # bytes sent
    cuts: Counter[tuple[Split, ...]] = field(default_factory=Counter, repr=False)  # the bytes of all results so cut
    inputs: list[Layout] = field(default_factory=list, repr=False)
    uncounted: dict[str, None] = field(default_factory=dict, repr=False)  # ops whose messages depend on values
    guesses: list[str] = field(default_factory=list, repr=False)
    wholes: list[Whole] = field(default_factory=list, repr=False)
    auto_cuts: list[str] = field(default_factory=list, repr=False)  # a line on each tensor that split="auto" has cut


class _Repeat(NamedTuple):
    """What a long function did. It does the same whenever it meets the same shapes."""

    results: list[TensorMeta]
    counts: Counts
    work: Reading
    transient: int


def _specs(tree: Any) -> list[Spec]:
    specs = (leaf._value.peek() for leaf in private.pytree.tree_leaves(tree) if isinstance(leaf, ShardTensorBase))
    return [spec for spec in specs if not spec.loose]


class DryRun(private.TorchDispatchMode, transport.Transport):
    def __init__(self, rank: int, hardware: Hardware, device: str) -> None:
        super().__init__()
        self.play, self.hardware, self.kernels = Play(rank, device), hardware, fake_tensor.Kernels(self._charge)
        self.timeline = Timeline(hardware, rank, device != "cpu")
        self._calling, self._phase, self._op = False, BEFORE, ""
        self._modules: list[str] = []
        self._marks: list[tuple[int, str]] = [(0, LOSS)]  # from this autograd number on, nodes are that module's
        self._lines: dict[int, CallSite] = {}
        self._repeats: dict[Any, _Repeat] = {}

    # Whose work it is

    def watch(self, model: nn.Module) -> None:
        for name, module in owners(model):
            module.register_forward_pre_hook(functools.partial(self._enter, name), prepend=True)
            module.register_forward_hook(self._leave, always_call=True)

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self.play.inputs = self.play.inputs or [spec.layout for spec in _specs(args)]
        self.play.accounts[name]  # noqa: B018 - accounts stand in the order of the calls
        self._modules.append(name)
        self._marks.append((private.sequence_number(), name))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        account = self.play.accounts[self._modules.pop()]
        account.output = account.output or max(_specs(output), key=lambda spec: spec.nbytes, default=None)
        self._marks.append((private.sequence_number(), self._modules[-1] if self._modules else LOSS))
        self._phase = LOSS if private.graph_task() < 0 else self._phase

    def _owner(self) -> str:
        if self._modules:
            return self._modules[-1]
        if private.graph_task() < 0:
            return self._phase
        if self._phase != UPDATE:
            self._phase, kept = UPDATE, Counter[str]()
            for owner, size in self.kernels.holdings():
                kept[owner] += size
            for owner in kept.keys() - {BEFORE, GRADIENTS, UPDATE}:
                self.play.accounts[owner].kept = max(self.play.accounts[owner].kept, kept[owner])
        node = private.current_node()
        if node is None or private.leaf_of(node) is not None or node.metadata.get(REDUCES):
            return GRADIENTS
        return self._marks[bisect.bisect(self._marks, private.node_number(node), key=lambda mark: mark[0]) - 1][1]

    def _charge(self, cost: fake_tensor.Cost | None) -> str:
        owner = self._owner()
        if cost is None:
            self._unless_replayed(self.hardware.plain_op, owner)
        else:
            self.timeline.kernel(*cost)
            self.play.launches += 1
            self.play.accounts[owner].launches += 1
        return owner

    def _unless_replayed(self, seconds: float, owner: str) -> None:
        if not self.hardware.captured or owner == UPDATE:
            self.timeline.on_host(seconds)

    def _where(self) -> CallSite:
        """In the backward pass, the line of the forward op."""
        node = private.current_node() if saved_specs.in_derivative() else None
        return (node and self._lines.get(private.node_number(node))) or call_site()

    def gathered(self, gather: errors.Gather) -> None:
        self.play.gathers.append((self._owner(), gather._replace(where=self._where())))

    # Messages

    @contextlib.contextmanager
    def sending_for(self, purpose: str) -> Iterator[None]:
        """Name what the block's messages are for, in the place of an op."""
        self._op, before = purpose, self._op
        try:
            yield
        finally:
            self._op = before

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """In the block the model runs, so what arrives is unknown."""
        self._calling = True
        try:
            yield
        finally:
            self._calling = False

    def _count(self, counts: Counts) -> None:
        self.play.add(counts)
        self.play.accounts[self._owner()].add(counts)
        if counts.bytes:
            is_bucket = not self._op and self._owner() == GRADIENTS
            self.play.by_op[GRADIENTS[1:] if is_bucket else self._op or call_site().op] += counts.bytes

    def start(self, round: transport.Round) -> float:
        """While the model is set up, all ranks are taken to say what this one says."""
        for _, buffer in round.receives:
            if self._calling or round.kind in ("reduce_scatter", "all_to_all"):
                self.kernels.forget(buffer)
            elif round.sends and buffer is not round.sends[0][1]:
                buffer.copy_(round.sends[0][1])
        sent, received = (sum(tensor.nbytes for _, tensor in side) for side in (round.sends, round.receives))
        self._count(Counts(sent, len(round.sends), received, launches=1))  # NCCL runs a batch as one kernel
        return self.timeline.start(round)

    def wait(self, round: transport.Round, handle: float) -> None:
        self.timeline.wait(handle)

    # Ops

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors: list[torch.Tensor] = []
        kwargs = kwargs or {}
        with private.no_torch_function():
            scalars = fake_tensor.describe(args, tensors), fake_tensor.describe(kwargs.items(), tensors)
            if any(isinstance(tensor, ShardTensorBase) for tensor in tensors):
                with self:
                    return self._sharded(func, args, kwargs, tensors)
            if (
                func.namespace == "profiler"
                or kwargs.get("device") == fake_tensor.META
                or any(t.is_meta for t in tensors)
            ):
                return func(*args, **kwargs)
            if func.namespace in ("c10d", "_c10d_functional"):
                raise errors.LayoutError(f"explain cannot follow the model's own collective, {call_site()}")
            if private.is_composite(func) and not private.has_own_kernel(func):
                with self:
                    return private.composite_kernel(func)(*args, **kwargs)
            return self.kernels.run(func, args, kwargs, tensors, scalars)

    def _sharded(self, func: Any, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]) -> Any:
        run = functools.partial(ShardTensorBase._public.__torch_dispatch__, func, (), args, kwargs)
        owner = self._owner()  # which notes what the forward pass has kept, before this op frees any of it
        self._unless_replayed(self.hardware.sharded_op, owner)
        if self._op:
            return run()
        if private.graph_task() < 0:
            self._lines.setdefault(private.sequence_number() - 1, call_site())
        self._op = str(func).removesuffix(".default")
        try:
            results = run()
        except fake_tensor.NeedsData:
            if (results := self._by_shape(func, args, kwargs, tensors)) is None:
                raise
            self.play.uncounted[f"{self._op} at {self._where().place}"] = None
        finally:
            self._op = ""
        for leaf in () if func.is_view else private.pytree.tree_leaves(results):
            if isinstance(leaf, ShardTensorBase) and (spec := leaf._value.spec).layout.splits:
                self.play.cuts[spec.layout.splits] += spec.nbytes
        return results

    def _by_shape(self, func: Any, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]) -> Any:
        """The results of an op whose messages depend on values, as indexing does, cut like its operands."""
        if "self" in private.written_arguments(func):
            return args[0]
        on = mesh_of_op(tensors)
        call = Call(func, args, kwargs, [value_of(tensor, on).spec for tensor in tensors], on)
        sources = sorted((spec.layout for spec in call.specs), key=lambda layout: -layout.numel)

        def result(form: TensorMeta) -> torch.Tensor:
            axes = {axis for source in sources for axis in source.split_axes}
            layout = covering(layout_like(form.shape, sources), axes, range(len(form.shape)), call.hints, sole=False)
            piece = fake_tensor.fake(TensorMeta.contiguous(layout.local_shape(on.me), form.dtype, form.device))
            return wrap_piece(self.kernels.track(piece, self._owner()), layout, on, form)

        try:
            return call.pack([form and result(form) for form in call.results])
        except RuntimeError:  # its shape depends on them too
            return None

    def repeatable(self, key: Hashable, function: Callable[[], Tensors], operands: Tensors) -> Tensors:
        """A ring of 64 groups has 63 steps in each block of a transformer. They are played for the first block only."""
        key, kernels, owner = (key, *map(TensorMeta.of, operands)), self.kernels, self._owner()
        if repeat := self._repeats.get(key):
            self._count(repeat.counts)
            self.timeline.repeat(repeat.work)
            kernels.peak = max(kernels.peak, kernels.live + repeat.transient)
            return [kernels.track(fake_tensor.fake(form), owner) for form in repeat.results]
        before, clocks, count = self.play.counts, self.timeline.read(), kernels.count
        live, peak, kernels.peak = kernels.live, kernels.peak, kernels.live
        results = function()
        transient, kernels.peak = kernels.peak - live, max(peak, kernels.peak)
        if kernels.count - count >= LONG_OP:
            counts = Counts(*(after - earlier for after, earlier in zip(self.play.counts, before, strict=True)))
            forms = list(map(TensorMeta.of, results))
            self._repeats[key] = _Repeat(forms, counts, self.timeline.read().since(clocks), transient)
        return results

    def step(self, step: Callable[[], Any]) -> Play:
        set_up = self.play
        self.play = play = Play(set_up.rank, set_up.device, resting_bytes=self.kernels.live)
        play.wholes, play.auto_cuts = set_up.wholes, set_up.auto_cuts
        (clocks := self.timeline).restart()
        self._phase, self.kernels.peak = BEFORE, self.kernels.live
        fake_tensor.guesses.clear()
        with self.calling():
            step()
        play.peak_bytes, play.guesses, play.accounts = self.kernels.peak, list(fake_tensor.guesses), dict(play.accounts)
        play.seconds, play.host_seconds, play.device_seconds = clocks.seconds, clocks.host, clocks.device
        play.waiting_seconds, play.network_bytes = clocks.waiting, round(clocks.network_bytes)
        return play


def running() -> DryRun:
    """The dry run in which this is called."""
    assert isinstance(transport.current, DryRun)
    return transport.current


@contextlib.contextmanager
def _apart(dry_run: DryRun) -> Iterator[None]:
    """Nothing that the step does may reach the process around it."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(
            torch.device("cpu") if torch.get_default_device().type != "cpu" else contextlib.nullcontext()
        )
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(transport.using(dry_run))
        stack.enter_context(errors.listening(dry_run.gathered))
        stack.enter_context(dry_run.kernels.guarding_reads())
        if dry_run.timeline.is_gpu:
            stack.enter_context(devices.playing_gpu(int(min(dry_run.hardware.memory, MOST_MEMORY))))
        yield


def play_rank(stage: Stage, axes: dict[str, int], rank: int, hardware: Hardware, device: str) -> Play:
    dry_run = DryRun(rank, hardware, device)
    with _apart(dry_run), playing(rank, tuple(axes.values()), tuple(axes)) as mesh:
        mesh_info(mesh)
        with dry_run:
            model, step = stage(mesh)
            dry_run.watch(model)
            try:
                return dry_run.step(step)
            except Exception as error:
                if fake_tensor.guesses:
                    error.add_note(
                        f"explain has no data, and made up the values read at {', '.join(fake_tensor.guesses)}."
                    )
                raise
