"""Where a model's run on pieces first differs from its run on whole tensors."""

from __future__ import annotations

import contextlib
import functools
import math
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle  # takes along the classes of a notebook or a script
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .. import errors
from ..api import auto_split
from ..api.parallel import parallelize
from ..api.sharding import init_mesh
from ..autograd.functions import to_plain
from ..callsite import failing_line
from ..comm import collectives
from ..comm.mesh import mesh_info, playing, world_size
from ..errors import DivergenceError, Gather, LayoutError
from ..layout.balance import balanced_sizes
from ..layout.cut import Layout
from ..runtime import job, launcher
from ..runtime.rendezvous import default_device_type, join
from .debug import debug
from .inputs import Dims, Inputs, as_module, copy_of, laid_out, layout_of
from .module_trace import Event, ModuleTrace
from .text import cut_text, gathers_text, shape_text
from .wholes import Whole, watch_wholes, wholes_text

# Against a tensor's largest value. Models often take some steps in float32 whatever their input.
TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-3}
HALF_TOLERANCE = 5e-2

Tensors = Mapping[Event, Tensor | None]


@dataclass(repr=False)
class Verdict:
    """True if the two runs agree."""

    title: str
    module: str | None = None  # the first that differs, as in `named_modules`: the model itself is ""
    finding: str = ""
    gathers: list[Gather] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.module is None

    def __repr__(self) -> str:
        return "\n".join([self.title, self.finding, *self.remarks])


class _Finding(NamedTuple):
    order: int  # the lowest among the ranks' findings is reported
    module: str
    text: str


def _error(found: Tensor | None, expected: Tensor | None, floor: float) -> float:
    """Measure the largest difference, over the largest value or `floor`."""
    if found is None or expected is None:
        present = expected if found is None else found
        return 0 if present is None else _error(torch.zeros_like(present), present, floor)
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return math.inf
    found = found.to(expected.device)
    same = (found == expected) | (found.isnan() & expected.isnan())
    if same.all():
        return 0
    if not (expected.is_floating_point() or expected.is_complex()):
        return math.inf
    difference = (found - expected).abs()[~same].nan_to_num(math.inf, math.inf).max().item()
    return difference / max(_peak(expected), floor, sys.float_info.min)


def _peak(tensor: Tensor | None) -> float:
    return 0 if tensor is None or not tensor.numel() else tensor.abs().nan_to_num(0, 0).max().item()


class _Comparison:
    def __init__(
        self,
        model: nn.Module,
        inputs: Inputs,
        mesh: DeviceMesh,
        split: Mapping[str, Any] | str | None,
        tolerance: float | None,
    ) -> None:
        self.inputs, self.mesh, self.split, self.tolerance = inputs, mesh, split, tolerance
        self.remarks: list[str] = []
        self.gathers: list[tuple[str, Gather]] = []
        self.cuts: list[Layout] = []
        self.wholes: list[Whole] = []
        self.auto_cuts: list[str] = []
        self.worst, self.count, self.double, self.draws = 0.0, 0, True, False
        self._layouts: list[Layout | None] = []

        def whole(tensor: Tensor) -> Tensor:
            """Gather a tensor, and give all ranks the first one's values."""
            self._layouts.append(layout_of(tensor))
            plain = to_plain(tensor.detach()).to(mesh_info(mesh).device, copy=True)
            collectives.broadcast(mesh_info(mesh), [plain])
            return plain

        self.model = copy_of(model, whole)
        self.tensors = [whole(tensor).requires_grad_(tensor.requires_grad) for tensor in inputs.tensors]
        collectives.synchronise_generators(mesh_info(mesh))
        with torch.no_grad():  # a gate that starts at zero would hide every fault behind it
            for parameter in self.model.parameters():
                if parameter.is_floating_point() and not parameter.any():
                    parameter.normal_(0, 0.1)

    def _copy(self, tensor: Tensor, device: torch.device) -> Tensor:
        wide = {torch.float32: torch.float64, torch.complex64: torch.complex128} if self.double else {}
        return tensor.detach().to(device, wide.get(tensor.dtype, tensor.dtype), copy=True)

    def _begin(self, mesh: DeviceMesh | None, cut: Callable[[int, Tensor], Tensor]) -> ModuleTrace:
        """Prepare a run of a fresh copy of the model, on `mesh` or in plain PyTorch."""
        device, layouts = mesh_info(mesh or self.mesh).device, iter(self._layouts)

        def convert(tensor: Tensor) -> Tensor:
            return laid_out(self._copy(tensor, device), next(layouts) if mesh is self.mesh else None, self.mesh)

        model = copy_of(self.model, convert)
        model = parallelize(model, mesh, split=self.split if mesh is self.mesh else None) if mesh else model
        tensors = [cut(at, self._copy(tensor, device)).detach() for at, tensor in enumerate(self.tensors)]
        # The copy lets a model write into its input.
        tensors = [t.requires_grad_().clone() if t.is_floating_point() or t.is_complex() else t for t in tensors]
        args, kwargs = self.inputs.call_with(tensors)
        if mesh is self.mesh:
            self.auto_cuts = auto_split.settle(model, args, kwargs)
            self.wholes = watch_wholes(model, args, kwargs)
        torch.manual_seed(0)
        return ModuleTrace(model, args, kwargs)

    def _whole(self, mesh: DeviceMesh | None = None) -> ModuleTrace:
        def cut(at: int, tensor: Tensor) -> Tensor:
            is_cut = mesh is not None and (at in self.inputs.dims or self.inputs.layouts[at])
            return laid_out(tensor, mesh_info(mesh).whole(tensor.shape), mesh) if mesh and is_cut else tensor

        trace = self._begin(mesh, cut)
        state = _random_state()
        trace.backward(trace.forward())
        self.draws = not all(map(torch.equal, state, _random_state()))
        trace.values = {event: to_plain(value) for event, value in trace.values.items()}
        trace.gradients = {event: g if g is None else to_plain(g) for event, g in trace.gradients.items()}
        return trace

    def reference(self) -> ModuleTrace:
        try:
            trace = self._whole()
        except (RuntimeError, TypeError, NotImplementedError, AssertionError):
            self.double = False  # an error that has another cause comes again
            trace = self._whole()
            self.remarks.append("The model does not run in float64, so small faults may pass for rounding.")
        if self.draws:
            self.remarks.append("The model draws random numbers, so the whole run is on a mesh of one rank.")
            with playing(0, (1,), ("domain",), self.mesh.device_type) as alone, errors.listening(lambda gather: None):
                trace = self._whole(alone)
        return trace

    def _first(self, found: Tensors, expected: Tensors, blamed: dict[Event, str], of: str = "") -> _Finding | None:
        """Find the first difference on any rank. Every rank looks at all tensors, since that takes messages."""
        findings = []
        floor = max((_peak(g) for event, g in expected.items() if event.kind == "parameter"), default=0) / 100
        for at, event in enumerate(event for event in blamed if event in expected):
            ours, theirs = found.get(event), expected[event]
            layout = None if ours is None else layout_of(ours)
            ours = ours if ours is None else to_plain(ours)
            is_inner = event.module and event.kind in ("input", "output")
            if is_inner and (ours is None or theirs is None or (layout is None and ours.shape != theirs.shape)):
                continue  # the model works on this rank's piece here
            if (either := ours if theirs is None else theirs) is None:
                continue
            dtype = either.dtype.to_real()
            limit = TOLERANCES.get(dtype, HALF_TOLERANCE) if self.tolerance is None else self.tolerance
            error = _error(ours, theirs, floor if event.kind == "parameter" else 0)
            self.worst, self.count = max(self.worst, error), self.count + 1
            if error > limit:
                text = f"{of}{_name(event, blamed[event])} {_difference(ours, theirs, layout, error)}"
                findings.append(_Finding(at, blamed[event], text))
        return min((found for some in job.collect(findings[:1]) for found in some), default=None)

    def _compare(self, expected: ModuleTrace, trace: ModuleTrace) -> _Finding | None:
        def note(gather: Gather) -> None:
            self.gathers.append((trace.innermost, gather))

        with errors.listening(note):
            outputs = trace.forward()
        if found := self._first(trace.values, expected.values, expected.order):
            return found
        with errors.listening(note):
            trace.backward(outputs)
        users = {event: expected.users[event] for event in reversed(expected.order) if event in expected.gradients}
        return self._first(trace.gradients, expected.gradients, users, "the gradient of ")

    def run(self) -> _Finding | None:
        """Find the module to blame. In the debug mode, a rank that fails alone leaves no other one waiting."""
        expected = self.reference()
        trace = self._begin(self.mesh, functools.partial(self.inputs.cut, mesh=self.mesh))
        self.cuts = [layout for arg in (*trace.args, *trace.kwargs.values()) if (layout := layout_of(arg))]
        found = None
        try:
            with debug():
                try:
                    found = self._compare(expected, trace)
                except DivergenceError:
                    raise
                except Exception as error:
                    raised = f"{type(error).__name__}: {error}\n    {failing_line(error)}"
                    found = _Finding(-1, trace.innermost, f"on rank {job.rank()}, it raises {raised}")
        except DivergenceError as error:
            found = found or _Finding(0 if trace.running else 1, trace.innermost, str(error))
        return min(filter(None, job.collect(found)), key=lambda finding: finding.order, default=None)


def _random_state() -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


def _name(event: Event, blamed: str) -> str:
    """Name a tensor as the module that is `blamed` sees it."""
    what = event.kind if event.name == "0" else f"{event.kind} {event.name}"
    if event.kind in ("input", "output"):
        verb = "passes to" if event.kind == "input" else "gets from"
        what = f"its {what}" if event.module == blamed else f"what it {verb} {event.module}"
    return f"{what} (call {event.call})" if event.call > 1 else what


def _difference(ours: Tensor | None, theirs: Tensor | None, layout: Layout | None, error: float) -> str:
    if ours is None or theirs is None:
        return f"is missing in the {'sharded' if ours is None else 'whole'} run."
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return f"is {ours.dtype} {tuple(ours.shape)}, but whole it is {theirs.dtype} {tuple(theirs.shape)}."
    difference = (ours.to(theirs.device, torch.cdouble) - theirs.to(torch.cdouble)).abs().nan_to_num(math.inf)
    index = tuple(int(at) for at in torch.unravel_index(difference.argmax(), difference.shape))
    how = f" by {error:.2g} of its largest value" if math.isfinite(error) else ""
    return f"differs{how}, most at {index} ({layout or f'a plain tensor, on rank {job.rank()}'})."


def _on_these_ranks(
    model: nn.Module, name: str, inputs: Inputs, split: Mapping[str, Any] | str | None, tolerance: float | None
) -> Verdict:
    join()  # which picks this rank's GPU
    devices = [torch.cuda.current_device()] if default_device_type() == "cuda" else []
    with torch.random.fork_rng(devices), torch.inference_mode(False), torch.enable_grad():
        mesh = inputs.mesh or init_mesh(inputs.domain, inputs.data)
        if math.prod(mesh.shape) != world_size():
            raise LayoutError("check needs inputs on a mesh of all ranks. Give it whole tensors, and domain=.")
        comparison = _Comparison(model, inputs, mesh, split, tolerance)
        found = comparison.run()
    cuts = "; ".join(f"{shape_text(layout)}, {cut_text(layout)}" for layout in comparison.cuts)
    verdict = Verdict(
        f"{name}, whole and on {world_size()} ranks" + (f" ({cuts})" if cuts else ""),
        finding=f"All agree: {comparison.count} tensors, to within {comparison.worst:.1g} of their largest values.",
        gathers=[gather for _, gather in comparison.gathers],
        remarks=[
            *comparison.remarks,
            *wholes_text(comparison.wholes, comparison.auto_cuts),
            gathers_text(comparison.gathers),
        ],
    )
    if not found:
        return verdict
    label = f"{found.module} ({type(model.get_submodule(found.module)).__name__})" if found.module else f"{name} itself"
    return replace(verdict, module=found.module, finding=f"The first difference is in {label}: {found.text}")


def _in_new_rank(work: Callable[[], Verdict] | bytes, file: Path) -> None:
    torch.set_num_threads(1)  # a forked process must not use its parent's pool of threads
    try:
        outcome = (pickle.loads(work) if isinstance(work, bytes) else work)()
    except Exception as error:
        error.add_note(f"Raised in a rank that check started, {failing_line(error)}")
        outcome = error
    if job.rank() == 0:
        file.write_bytes(cloudpickle.dumps(outcome))


def _on_new_ranks(ranks: int, work: Callable[[], Verdict]) -> Verdict:
    """Start ranks for `work`, by a fork where that is safe: it is quick, and takes along the user's ops and rules."""
    may_fork = sys.platform == "linux" and not dist.is_initialized() and not torch.accelerator.is_available()
    with tempfile.TemporaryDirectory() as folder:
        file, task = Path(folder) / "verdict", work if may_fork else cloudpickle.dumps(work)
        with contextlib.nullcontext() if may_fork else launcher.without_main():
            status = launcher.launch(ranks, _in_new_rank, task, file, start_method="fork" if may_fork else "spawn")
        if status == launcher.INTERRUPTED:
            raise KeyboardInterrupt
        if status or not file.exists():
            raise RuntimeError(f"the ranks that check started ended with status {status}. Their output says why.")
        outcome = pickle.loads(file.read_bytes())
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def check(
    model: Callable[..., Any],
    *inputs: Any,
    domain: Dims | None = None,
    data: int = 1,
    dim: Dims | Mapping[int, Dims] | None = None,
    sizes: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    split: Mapping[str, Any] | str | None = None,
    tolerance: float | None = None,
    quiet: bool = False,
) -> Verdict:
    """Run copies of `model` whole and on pieces, and print the first module whose output or gradient differs.

    In a job of several ranks, all must call it. Elsewhere it starts ranks of its own, two by default. The result is
    true if all agree, so a test can be `assert check(model, x)`.

    domain, data, dim, sizes, kwargs, split: as for `explain`, but the default cut is uneven.
    tolerance: for the largest difference over a tensor's largest value. By default 1e-5 in float64, 1e-3 in float32.
    """
    module, given = as_module(model), Inputs(inputs, kwargs, domain, data, dim, sizes)
    if world_size() == 1 and any(map(layout_of, given.tensors)):  # on a mesh of one rank, as in a notebook
        cuts = {at: layout.splits for at, t in enumerate(given.tensors) if (layout := layout_of(t))}
        dims = {at: [s.dim for s in splits if s.dim is not None] for at, splits in cuts.items()}
        inputs, kwargs = given.call_with([to_plain(tensor).detach() for tensor in given.tensors])  # type: ignore[assignment]
        dim = {at: dims[at] for at in dims if dims[at]} or None if dim is None else dim
        given = Inputs(inputs, kwargs, domain, data, dim, sizes)
    if given.ranks < 2:
        raise LayoutError(f"check needs at least two ranks, but got domain={domain}, data={data}.")
    if any(tensor.is_meta for tensor in (*given.tensors, *module.parameters())):
        raise LayoutError("check needs values, but got meta tensors. Give it a small real input, or use explain.")
    if sizes is None and given.dims:
        given.sizes = _uneven(given)
    name = getattr(model, "__name__", type(model).__name__)
    work = functools.partial(_on_these_ranks, module, name, given, split, tolerance)
    verdict = work() if world_size() > 1 else _on_new_ranks(given.ranks, work)
    if not quiet and job.rank() == 0:
        print(verdict)
    return verdict


def _uneven(inputs: Inputs) -> list[tuple[int, ...]] | None:
    """Equal pieces hide faults, such as a mean of the ranks' means."""
    cuts = {
        tuple(inputs.tensors[at].shape[d] for d in (dims if isinstance(dims, Sequence) else [dims]))
        for at, dims in inputs.dims.items()
    }
    if len(cuts) > 1:
        return None
    (extents,) = cuts
    parts = inputs.domain if len(extents) == len(inputs.domain) else [math.prod(inputs.domain)] * len(extents)
    return [balanced_sizes(n, [2 + at % 3 for at in range(count)]) for n, count in zip(extents, parts, strict=True)]
