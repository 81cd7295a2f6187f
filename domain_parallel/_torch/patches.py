"""Every lasting change that this package makes to torch. docs/architecture.md lists them for users.

Each says why it is needed, and leaves a program without ShardTensors its behaviour. A release of torch that lacks what
a patch needs gets one warning, which names what will not work.
"""

from __future__ import annotations

import copy
import functools
import importlib
import operator
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ParamSpec

import torch
import torch.utils._device
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..errors import LayoutError
from .private import Op, hide_from_ddp, no_torch_function

Parameters = ParamSpec("Parameters")

_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


def _needs(module: str, *names: str, for_: str) -> Callable[[Callable[Parameters, None]], Callable[Parameters, None]]:
    """Apply a patch only if this release of torch has these attributes of `module`."""

    def guard(patch: Callable[Parameters, None]) -> Callable[Parameters, None]:
        @functools.wraps(patch)
        def guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
            try:
                operator.attrgetter(*names)(importlib.import_module(module))
            except (AttributeError, ImportError):
                warnings.warn(f"domain-parallel does not support {for_} on torch {torch.__version__}.", stacklevel=1)
            else:
                patch(*args, **kwargs)

        return guarded

    return guard


def wrap_engine(wrapper: Callable[..., Any]) -> None:
    """Send every `backward` and `grad` call through `wrapper(engine, roots, gradients, ...)`.

    A loss may be a plain tensor, so no method of ours would see the call. Without this, gradients would be wrong; so
    here a missing name is an error.
    """
    torch.autograd._engine_run_backward = functools.partial(wrapper, torch.autograd._engine_run_backward)


def guard_data_setter(kind: type) -> None:
    """Make `plain.data = tensor` raise for a tensor of `kind`. Torch would take its storage, which has no memory.

    The key that the kernel is registered for belongs to tensor subclasses alone.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: torch.Tensor, data: torch.Tensor) -> bool:
        if isinstance(data, kind) and not isinstance(tensor, kind):
            raise LayoutError(
                f"the .data of a plain tensor cannot be set to a ShardTensor ({data._layout}). "  # type: ignore[attr-defined]
                "Assign its .full_tensor(), or write it with .data.copy_()."
            )
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, tensor, data)

    _library.impl(op, kernel, "PythonTLSSnapshot")


def export_by_protocol(kind: type[torch.Tensor]) -> None:
    """Make `to_dlpack` ask a tensor of `kind` for its `__dlpack__`. Torch's C function would go past it."""
    usual = torch.utils.dlpack.to_dlpack

    @functools.wraps(usual)
    def to_dlpack(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor.__dlpack__() if isinstance(tensor, kind) else usual(tensor, *args, **kwargs)

    torch.to_dlpack = torch.utils.dlpack.to_dlpack = to_dlpack  # type: ignore[assignment]


@_needs("torch", "utils._device.DeviceContext", "random._seed_custom_device", for_="models on the meta device")
def record_on_meta(begin: Callable[[], Any], is_wanted: Callable[[], bool], seeded_outside: Callable[[], None]) -> None:
    """Tell a recording, from `begin()`, of the calls, the seeds and the end of each `with torch.device("meta")` block.

    Torch keeps nothing of how a tensor on the meta device would have been initialised. The calls run as before, and
    the contexts of other devices stay torch's own, as do all unless a recording `is_wanted`.
    """
    usual: Any = torch.utils._device.DeviceContext
    initialise, seed_other_devices = usual.__init__, torch.random._seed_custom_device

    class MetaContext(usual):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if torch.compiler.is_compiling():
                return usual.__torch_function__(self, function, types, args, kwargs)
            kwargs = kwargs or {}
            run = functools.partial(usual.__torch_function__, self, function, types, args, kwargs)
            return self.recording.call(run, function, args, kwargs)

        def __del__(self) -> None:  # a `with` block calls no `__exit__` of this class
            if self.is_outermost and not sys.is_finalizing():
                self.recording.end()

    def present() -> Any:
        modes = torch.overrides._get_current_function_mode_stack()
        return next((mode.recording for mode in modes if isinstance(mode, MetaContext)), None)

    def __init__(self: Any, device: Any) -> None:
        initialise(self, device)
        if not torch.compiler.is_compiling() and self.device.type == "meta" and type(self) is usual and is_wanted():
            self.recording, self.is_outermost = present() or begin(), present() is None
            self.__class__ = MetaContext

    def seeding(seed: int) -> None:
        if recording := present():
            recording.seeded(seed)
        else:
            seeded_outside()
        seed_other_devices(seed)

    @functools.wraps(set_state := torch.set_rng_state)
    def setting(new_state: torch.Tensor) -> None:
        if recording := present():
            recording.refuse("sets the generator's state, as fork_rng does")
        set_state(new_state)

    torch.set_rng_state = setting
    usual.__init__, torch.random._seed_custom_device = __init__, seeding


# Optimizers


@_needs("torch.distributed.tensor", "DTensor._op_dispatcher._custom_op_handlers", for_="lists with a DTensor in them")
def take_over_from_dtensor(ops: Sequence[Op], handler: Callable[..., Any], wanted: Callable[..., bool]) -> None:
    """Where `wanted(args)`, `handler(op, args, kwargs)` runs an op that has a DTensor among its operands.

    DTensor refuses a list that also has tensors of other kinds, before any other class is asked.
    """
    handlers: dict[Op, Any] = DTensor._op_dispatcher._custom_op_handlers
    theirs = {id(op): own for op, own in handlers.items()}

    def run(op: Op, args: Any, kwargs: Any) -> Any:
        if wanted(args):
            with no_torch_function():
                return handler(op, args, kwargs)
        if own := theirs.get(id(op)):
            return own(op, args, kwargs)
        handlers.pop(op, None)  # DTensor's own dispatch has no other entrance
        try:
            return op._op(*args, **kwargs)
        finally:
            handlers[op] = run

    handlers.update(dict.fromkeys(ops, run))


@_needs("torch.optim.optimizer", "_foreach_supported_types", for_="foreach optimizers by default")
def allow_foreach(kind: type) -> None:
    """Add `kind` to the two lists in which torch looks up a tensor's exact type, as DTensor does."""
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        sys.modules[module]._foreach_supported_types.append(kind)


@_needs("torch.nn.utils.clip_grad", "_get_total_norm", for_="clipping gradients of several kinds")
def replace_total_norm(function: Callable[..., Any]) -> None:
    """Make `function` torch's `get_total_norm`, also for `clip_grad_norm_`. Torch stacks norms of unlike kinds."""
    function.__doc__ = torch.nn.utils.get_total_norm.__doc__
    torch.nn.utils.clip_grad._get_total_norm = torch.nn.utils.get_total_norm = function


def before_optimizer_steps(hook: Callable[..., None]) -> None:
    """Hook all optimizers, since a parameter does not know its own."""
    register_optimizer_step_pre_hook(hook)


# Data parallelism and checkpoints


@_needs(
    "torch.nn.parallel",
    *(f"DistributedDataParallel.{name}" for name in ("_assign_modules_buffers", "_sync_module_buffers")),
    for_="DDP around split buffers",
)
def hide_in_ddp(at_first: Callable[[Any], list[str]], later: Callable[[Any], list[str]]) -> None:
    """DDP leaves alone the tensors that `at_first(module)` names, and before each step the buffers that `later` does.

    It reads such a list only once, and only from the outermost module, which may be Lightning's and not ours.
    """
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    initialise, list_buffers, send_buffers = ddp.__init__, ddp._assign_modules_buffers, ddp._sync_module_buffers

    @functools.wraps(initialise)
    def __init__(self: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        hide_from_ddp(module, at_first(module))
        initialise(self, module, *args, **kwargs)

    @functools.wraps(list_buffers)
    def listing_buffers(self: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and (names := later(self.module)):
            self.parameters_to_ignore = {*self.parameters_to_ignore, *names}
        list_buffers(self)

    @functools.wraps(send_buffers)
    def sending_buffers(self: Any, *args: Any, **kwargs: Any) -> None:
        if self.modules_buffers:  # none may be left
            send_buffers(self, *args, **kwargs)

    ddp.__init__, ddp._assign_modules_buffers, ddp._sync_module_buffers = __init__, listing_buffers, sending_buffers


@_needs("torch.distributed.checkpoint.state_dict", "_maybe_full_or_cpu_state_dict", for_="full_state_dict=True")
def join_in_full_state_dicts(join: Callable[[Any, bool], Any]) -> None:
    """With `full_state_dict=True`, state goes through `join(state, on_all_ranks)`. Torch joins only its own classes."""
    module: Any = sys.modules["torch.distributed.checkpoint.state_dict"]
    finish = module._maybe_full_or_cpu_state_dict

    def finishing(state: Any, info: Any, *args: Any, **kwargs: Any) -> Any:
        return finish(join(state, not info.cpu_offload) if info.full_state_dict else state, info, *args, **kwargs)

    module._maybe_full_or_cpu_state_dict = finishing


@_needs("torch.distributed._state_dict_utils", "_broadcast_tensors", for_="broadcast_from_rank0=True")
def cut_in_broadcast_state_dicts(kind: type, cut: Callable[[Any, Any], Any]) -> None:
    """What arrives for a tensor of `kind` becomes `cut(whole, tensor)` at once. Torch would keep all of them whole."""
    module: Any = sys.modules["torch.distributed._state_dict_utils"]
    broadcast = module._broadcast_tensors

    def broadcasting(full: Any, local: dict[str, Any], keys: list[str], *args: Any, **kwargs: Any) -> None:
        split = {key: local[key] for key in keys if isinstance(local.get(key), kind)}
        broadcast(full, local, keys, *args, **kwargs)
        local.update((key, cut(local[key], like)) for key, like in split.items() if local[key].shape == like.shape)

    module._broadcast_tensors = broadcasting


# Compiling


def when_imported(name: str, callback: Callable[[], None]) -> None:
    """Call back now, or right after the module's import, which may take seconds that most programs need not spend."""

    class Finder:
        @staticmethod
        def find_spec(wanted: str, path: Any = None, target: Any = None) -> Any:
            if wanted != name:
                return None
            later = sys.meta_path[sys.meta_path.index(Finder) + 1 :]  # an editable install has a finder of its own
            spec: Any = next(filter(None, (finder.find_spec(wanted, path, target) for finder in later)), None)
            if spec is not None and spec.loader is not None:
                spec.loader = copy.copy(spec.loader)  # that of a zip file serves all its modules
                execute = spec.loader.exec_module

                def execute_and_call_back(module: types.ModuleType) -> None:
                    execute(module)
                    sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not Finder]
                    callback()

                spec.loader.exec_module = execute_and_call_back
            return spec

    if sys.modules.get(name) is not None:
        callback()
    else:
        sys.meta_path.insert(0, Finder)


def treat_as_plain_in_dynamo(kind: type, captured: Callable[[Any, Any], Any]) -> None:
    """Dynamo traces such tensors as plain ones, and runs a graph that takes any as `captured(graph, backend)`.

    Its own way with subclasses cannot express uneven cuts or messages.
    """
    from torch._dynamo import output_graph
    from torch._dynamo.variables import builder

    graphs: Any = output_graph.OutputGraph
    if not hasattr(builder, "infer_subclass_type"):  # in such a release, ops on these tensors stay in eager mode
        return
    subclass_of, call_backend = vars(builder)["infer_subclass_type"], graphs.call_user_compiler

    def call_user_compiler(self: Any, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        if any(isinstance(tensor, kind) for tensor in (*inputs, *graph.parameters(), *graph.buffers())):
            return captured(graph, self.compiler_fn).__call__
        return call_backend(self, graph, inputs)

    for with_numpy in (False, True):
        builder.VariableBuilder._type_dispatch_impl(with_numpy)[kind] = builder.VariableBuilder.wrap_tensor
    builder.infer_subclass_type = lambda value: None if type(value) is kind else subclass_of(value)  # type: ignore[assignment]
    graphs.call_user_compiler = call_user_compiler


@_needs("torch._dynamo.trace_rules", "SKIP_DIRS", "_recompile_re", "manual_torch_name_rule_map", for_="torch.compile")
def hide_from_dynamo(paths: Sequence[Path], but: Sequence[Callable[..., Any]]) -> None:
    """A call into these files and folders ends a graph. Those in `but` are traced where traced code calls them."""
    from torch._dynamo import trace_rules, variables

    trace_rules.SKIP_DIRS.extend(f"{path.as_posix()}/" if path.is_dir() else path.as_posix() for path in paths)
    trace_rules._recompile_re()
    trace_rules.manual_torch_name_rule_map.update(
        (f"{function.__module__}.{function.__name__}", variables.UserFunctionVariable) for function in but
    )
    trace_rules.get_torch_obj_rule_map.cache_clear()


@_needs("torch._dynamo.variables.torch_function", "SymbolicTorchFunctionState.in_torch_function_mode", for_="compiling")
def ignore_mode_in_dynamo(kind: type) -> None:
    """Hide a function mode. Under any, dynamo steps into torch's Python methods, some of which it cannot trace."""
    from torch._dynamo.variables.torch_function import SymbolicTorchFunctionState

    ignored = (kind, *getattr(SymbolicTorchFunctionState.in_torch_function_mode, "ignored", ()))

    def in_mode(self: Any) -> bool:
        return any(type(getattr(mode, "value", None)) not in ignored for mode in self.mode_stack)

    in_mode.ignored = ignored  # type: ignore[attr-defined]
    SymbolicTorchFunctionState.in_torch_function_mode = in_mode  # type: ignore[method-assign]
