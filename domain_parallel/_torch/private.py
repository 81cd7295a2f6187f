"""Torch's private APIs, and the differences between its versions. Nothing here changes torch: `patches` does."""

from __future__ import annotations

import contextlib
import datetime
import functools
import math
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.nn.attention import SDPBackend
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

__all__ = ["TorchDispatchMode", "pytree"]

Function = Callable[..., Any]  # one of torch's, or a kernel
Op = torch._ops.OpOverload
OpPacket = torch._ops.OpOverloadPacket
_Key = torch._C.DispatchKey

no_torch_function = torch._C.DisableTorchFunction
no_subclass_torch_function = torch._C.DisableTorchFunctionSubclass
with_torch_function: Any = torch._C._EnableTorchFunction  # type: ignore[attr-defined]

no_dispatch = torch._C._DisableTorchDispatch
disabled_torch_function: Any = torch._C._disabled_torch_function_impl
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def is_tracing() -> bool:
    """Whether ops are being recorded on tensors without data."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_making_graph() -> bool:
    """Whether `make_fx` is recording ops on real tensors, as it does for `torch.func.linearize`."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None and not is_tracing()


def has_dispatch_mode() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


class RecordingMode(TorchDispatchMode):
    """A mode that records real ops, to run them again on other values."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Dynamo stands aside under a mode, but `flex_attention` needs it to find what its functions capture."""
        return getattr(torch._higher_order_ops.utils, "_in_hop_compile", bool)()

    def refuse(self, reason: str) -> None:
        """Hear that what is running would be wrong for other values."""
        raise NotImplementedError

    def assume(self, indices: Sequence[torch.Tensor], holds: Callable[[], bool], effect: Callable[[], None]) -> None:
        """Hear that what is running is right only while `holds` finds the indices unchanged, and has this `effect`."""
        raise NotImplementedError

    def repeat(self, effect: Callable[[], None]) -> None:
        """Hear of a function that each replay must call at this place."""
        raise NotImplementedError


def recording() -> RecordingMode | None:
    modes = _get_current_dispatch_mode_stack() if has_dispatch_mode() else ()
    return next((mode for mode in modes if isinstance(mode, RecordingMode)), None)


def outside_tracing() -> contextlib.AbstractContextManager[Any]:
    """For making plans, and tensors that a cache keeps: no compiler or dry run takes that for part of a step."""
    return _disable_current_modes() if has_dispatch_mode() else contextlib.nullcontext()


# Tensors


# Takes the class, shape, strides, offset, memory format, dtype, layout and device.
make_wrapper: Callable[..., torch.Tensor] = torch.Tensor._make_wrapper_subclass


# Makes C++ code that asks a wrapper for its address raise. It would otherwise be given a null pointer.
forbid_pointer: Callable[[torch.Tensor], None] = torch._C._set_throw_on_mutable_data_ptr  # type: ignore[attr-defined]


def is_pointer_error(error: BaseException | None) -> bool:
    """Whether C++ code has asked for the address of a tensor without memory."""
    words = "Cannot access data pointer of Tensor", "its data is not allocated yet", "on an invalid python storage"
    return isinstance(error, RuntimeError) and any(some in str(error) for some in words)


def is_torchs_key(frame: types.FrameType) -> bool:
    """Whether this code of torch's takes an address only to tell tensors apart, or to see that there is one."""
    return frame.f_globals.get("__name__") in ("torch.autograd.graph", "torch.nn.modules.rnn", "torch._dynamo.utils")


def as_subclass(cls: type[torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """Unlike the method of this name, it gives the result Python dispatch."""
    return torch.Tensor._make_subclass(cls, tensor)


def resize_wrapper(wrapper: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Give a wrapper a new storage without memory."""
    like = torch.empty(tuple(shape), device="meta")
    new = make_wrapper(type(wrapper), shape, like.stride(), 0, dtype=wrapper.dtype, device=wrapper.device)
    with no_dispatch():
        return wrapper.set_(new.untyped_storage(), 0, shape, like.stride())


def set_lazy_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> None:
    torch._C._set_conj(tensor, conj)
    torch._C._set_neg(tensor, neg)


def set_geometry(wrapper: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> None:
    """Change a wrapper's own sizes, as an in-place view does."""
    with torch._C._DisableTorchDispatch():
        wrapper.as_strided_(shape, strides, offset)


def write_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def write_counter(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor whose `write_count` is that of `tensor` from now on. It does not keep its storage alive."""
    counter = tensor.detach()
    counter.data = tensor.new_empty(0)
    return counter


def swap_values(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Unlike `swap_tensors`, this leaves each its class and attributes, and allows weak references, as an RNN has."""
    torch._C._swap_tensor_impl(tensor, other)


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def gradient_hooks(tensor: torch.Tensor) -> list[Function]:
    kinds = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [hook for hooks in kinds if hooks for hook in hooks.values()]


def local_of(dtensor: DTensor) -> torch.Tensor:
    local = dtensor._local_tensor
    return local.wait() if hasattr(local, "wait") else local  # it may be a collective in flight


_mesh_of = operator.attrgetter("_spec.mesh")


def are_of_one_mesh(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether all are DTensors of one mesh. Every list op of a program that uses only those waits for the answer."""
    if {*map(type, tensors)} != {DTensor}:
        return False
    meshes = list(map(_mesh_of, tensors))
    return meshes.count(meshes[0]) == len(meshes)


def is_plain_shard(placement: Placement) -> bool:
    """Whether this is `Shard` itself. Its private strided kin orders the pieces differently."""
    return type(placement).__name__ == "Shard"


def root_of(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that this one is a slice of, or itself."""
    return mesh._get_root_mesh()


def flattened(mesh: DeviceMesh) -> DeviceMesh:
    """The same ranks along one axis, with the same root. All ranks of the job must call this.

    The root does not list it. DTensor would gather over a listed one, and so misplace the rows of uneven nested shards.
    """
    root = root_of(mesh)
    made = vars(root).setdefault("_domain_parallel_flattened", {})
    if mesh.mesh_dim_names not in made:
        listed = dict(root._flatten_mapping)
        made[mesh.mesh_dim_names] = mesh._flatten()
        root._flatten_mapping = listed
    return made[mesh.mesh_dim_names]


class _GrouplessMesh(DeviceMesh):
    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        axis = (self.mesh_dim_names or ()).index(mesh_dim) if isinstance(mesh_dim, str) else mesh_dim or 0
        return (self.get_coordinate() or ())[axis]

    def get_group(self, mesh_dim: int | str | None = None) -> Any:
        raise NotImplementedError("the mesh of a dry run has no process groups")

    def __getitem__(self, names: str | tuple[str, ...]) -> DeviceMesh:
        names, own = (names,) if isinstance(names, str) else names, self.mesh_dim_names or ()
        if names == own:
            return self
        ranks = self.mesh[tuple(slice(None) if name in names else self.get_local_rank(name) for name in own)]
        return _GrouplessMesh(
            "cpu", ranks, mesh_dim_names=names, _init_backend=False, _rank=self._rank, _root_mesh=self
        )


def mesh_without_groups(rank: int, shape: Sequence[int], names: tuple[str, ...], device_type: str) -> DeviceMesh:
    """A mesh as `rank` would see it. It needs no process group."""
    ranks = torch.arange(math.prod(shape)).view(*shape)
    return _GrouplessMesh(device_type, ranks, mesh_dim_names=names, _init_backend=False, _rank=rank)


def default_timeout(device: torch.device) -> datetime.timedelta | None:
    """How long the default process group waits for a message of `device`, if its backend tells."""
    backend: Any = torch.distributed.group.WORLD._get_backend(device)  # type: ignore[union-attr]
    return getattr(getattr(backend, "options", None), "_timeout", None)


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def is_staging(frame: types.FrameType) -> bool:
    """Whether this is `async_save`, which takes a tensor without an address for a wrapper and copies its fields."""
    return frame.f_globals.get("__name__") == "torch.distributed.checkpoint._state_dict_stager"


def identity_of(generator: torch.Generator) -> int:
    """The same for all Python objects of one generator."""
    return generator._cdata  # type: ignore[attr-defined]


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The strided tensors that hold a tensor's data: a sparse one's indices and values, and otherwise itself."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor]


def has_memory(tensor: torch.Tensor) -> bool:
    """Autograd's efficient zeros have none."""
    return not tensor._is_zerotensor()


def has_values(tensor: torch.Tensor) -> bool:
    """Whether a strided tensor has elements in memory. FSDP2 frees the storage of weights that live on."""
    if not tensor.numel() or tensor.is_quantized or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return False
    return has_memory(tensor) and torch._C._has_storage(tensor) and tensor.untyped_storage().nbytes() > 0


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd takes this one for a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


# Ops


def op_of(op: Any) -> Op | OpPacket | None:
    """The dispatcher's op for what `torch.library.custom_op` returns, or for an entry of `torch.ops`."""
    op = getattr(op, "_opoverload", op) if not isinstance(op, Op | OpPacket) else op
    return op if isinstance(op, Op | OpPacket) else None


def is_composite(op: Op) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), _Key.CompositeImplicitAutograd
    )


@functools.cache
def has_own_kernel(op: Op) -> bool:
    """Whether a device runs the op as one kernel, though it may also have a composite form."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.CPU)


def composite_kernel(op: Op) -> Callable[..., Any]:
    return functools.partial(op._op_dk, _Key.CompositeImplicitAutograd)


@functools.cache
def argument_names(op: Op) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


def bind(op: Op, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> dict[str, Any]:
    """All of an op's arguments by name, defaults included."""
    given = {**dict(zip(argument_names(op), args, strict=False)), **(kwargs or {})}
    return {argument.name: given.get(argument.name, argument.default_value) for argument in op._schema.arguments}


@functools.cache
def written_arguments(op: Op) -> tuple[str, ...]:
    return tuple(a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write)


@functools.cache
def maybe_written_arguments(op: Op) -> tuple[str, ...]:
    """Also those that the schema does not mark, such as a batch norm's running statistics."""
    info = torch._C._SchemaInfo(op._schema)
    return tuple(name for name in argument_names(op) if info.is_mutable(name) or name.startswith("running_"))


@functools.cache
def out_arguments(op: Op) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments if argument.is_out)


@functools.cache
def input_signature(op: Op) -> tuple[tuple[str, str], ...]:
    return tuple((argument.name, str(argument.type)) for argument in op._schema.arguments if not argument.is_out)


def _overloads_like(op: Op) -> Iterator[Op]:
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return (other for other in overloads if input_signature(other) == input_signature(op))


def functional_form(op: Op) -> Op | None:
    return next((other for other in _overloads_like(op) if not written_arguments(other)), None)


def out_of_place_form(op: Op) -> Op | None:
    """For an op such as `tril_`, the one without an underscore."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not name.endswith("_") or torch.Tag.inplace_view in op.tags:
        return None
    twin = getattr(getattr(torch.ops.aten, name[:-1], None), op._overloadname, None)
    return twin if isinstance(twin, Op) and input_signature(twin) == input_signature(op) else None


def copying_form(view: Op) -> Op:
    """The op that gives a copy of what this one gives a view of."""
    return getattr(getattr(torch.ops.aten, f"{view.overloadpacket.__name__}_copy"), view._overloadname)


def out_form(op: Op) -> Op | None:
    return next((other for other in _overloads_like(op) if len(out_arguments(other)) == 1), None)


def run_on_meta(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op is torch.ops.aten.linalg_vector_norm.default and len(args) > 2 and args[2]:
        x, order, dims, *others = args  # torch 2.11 keeps a dim of size one that is counted from the end
        args = x, order, [dim + x.ndim if -x.ndim <= dim < 0 else dim for dim in dims], *others
    if op._overloadname == "dtype" and op.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm"):
        *operands, dtype = args  # not all of these have a meta kernel
        return op.overloadpacket.default(*(operand.to(dtype) for operand in operands), **kwargs)
    if op is torch.ops.aten._pin_memory.default:
        return args[0].clone()
    return op(*args, **kwargs)


def run_on_meta_as(device: torch.device, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Like `run_on_meta`, but a kernel that asks learns the real device. Otherwise it checks what CUDA's would."""
    from torch._subclasses import fake_tensor

    mode = fake_tensor.FakeTensorMode()
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda t: fake_tensor.FakeTensor(mode, t, device), (args, kwargs))
    with fake_tensor.in_kernel_invocation_manager(mode):
        return run_on_meta(op, args, kwargs)


def kernel_of(op: Op) -> Callable[..., Any]:
    """The op without its Python wrapper."""
    return op._op


class _Dispatched(Exception):
    """Carries the op and the arguments that a call has come to."""


class _Probe(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = pytree.tree_leaves((args, sorted((kwargs or {}).items())))
        raise _Dispatched(func, [id(leaf) if isinstance(leaf, torch.Tensor) else repr(leaf) for leaf in leaves])


def quickest_call(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Function:
    """What runs `op` on arguments like these soonest: its Python binding if that comes to the very same call."""

    def dispatched(function: Function) -> object:
        try:
            with below_autograd(), _Probe():
                function(*args, **kwargs)
        except _Dispatched as call:
            return call.args
        except (TypeError, RuntimeError):  # a binding takes other arguments
            pass
        return function

    owners = (torch._C._VariableFunctions, torch._C._nn, torch._C.TensorBase) if op.namespace == "aten" else ()
    bindings = filter(None, (getattr(owner, op.overloadpacket.__name__, None) for owner in owners))
    return next((binding for binding in bindings if dispatched(binding) == dispatched(op._op)), op._op)


def ops_named(pattern: Callable[[Any], bool]) -> Iterator[Op]:
    """The overloads, but for the `out=` ones, of those functions of torch that pass the test."""
    for name, function in vars(torch).items():
        if isinstance(function, types.BuiltinFunctionType) and pattern(function):
            packet = getattr(torch.ops.aten, name)
            yield from (op for op in (getattr(packet, o) for o in packet.overloads()) if not out_arguments(op))


def foreach_norm(tensors: Sequence[torch.Tensor], order: float, dtype: torch.dtype | None = None) -> Any:
    return torch._foreach_norm(list(tensors), order, dtype)


def overlooks_onednn(volume: torch.Tensor, weight: torch.Tensor) -> bool:
    """Torch leaves the last dim out when it decides whether a volume is large enough for its fast CPU kernel.

    A piece would then take the other kernel, at many times the time and the memory that the whole takes.
    """
    if volume.ndim != 5 or not volume.is_cpu or volume.dtype != torch.float32 or is_tracing():
        return False
    is_overlooked = len(volume) == 1 and math.prod(volume.shape[:4]) <= 20480 < volume.numel()
    enabled = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return is_overlooked and bool(enabled) and weight.shape[-2:] != (1, 1)


# Autograd


class Node(Protocol):
    """A node of autograd's graph. Torch's own class is abstract, and lacks some of this."""

    metadata: dict[str, Any]
    next_functions: tuple[tuple[Node | None, int], ...]

    def __getattr__(self, name: str) -> Any: ...


class Context(Protocol):
    """The `ctx` of a custom Function, on which it keeps whatever its backward needs."""

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: object) -> None: ...


sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr  # that of this thread's next node
current_node: Callable[[], Node | None] = torch._C._current_autograd_node  # type: ignore[assignment]
graph_task: Callable[[], int] = torch._C._current_graph_task_id  # -1 outside a backward pass
node_of: Callable[[torch.Tensor], Node | None] = operator.attrgetter("grad_fn")


def node_number(node: Node) -> int:
    return node._sequence_nr()


def set_node_number(node: Node, number: int) -> None:
    """Of the nodes that are ready, the engine runs the one with the highest number first."""
    node._set_sequence_nr(number)  # type: ignore[attr-defined]


def is_replay_on_detached_base(error: RuntimeError) -> bool:
    """Autograd renews the node of a subclass's view by taking it again, and asserts that this gives a node."""
    return str(error).startswith("new_fn INTERNAL ASSERT FAILED")


def leaf_of(node: Node | None) -> torch.Tensor | None:
    """The leaf whose `.grad` the node adds to, if it is such a node."""
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None  # type: ignore[attr-defined, union-attr]


def module_of(node: Node) -> str:
    """The module that defines the node's custom Function; empty for torch's own nodes."""
    return node._forward_cls.__module__ if isinstance(node, torch._C._FunctionBase) else ""


@functools.cache
def saves_tensors(kind: type[Node]) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(kind))


def is_dtensors(node: Node) -> bool:
    return module_of(node).startswith("torch.distributed.tensor")


def writes_view(node: Node) -> bool:
    return node.name().endswith("CopySlices")


def repeats_values(node: Node) -> bool:
    return node.name() in ("ExpandBackward0", "RepeatBackward0")


def starts_from_zeros(node: Node) -> bool:
    """Whether the node's formula makes plain zeros of its operand's whole shape."""
    names = ("Split", "UnsafeSplit", "MaxBackward0", "MinBackward0", "Topk", "Sort", "Kthvalue", "Median", "Mode")
    return node.name().startswith((*names, "Nanmedian"))


def output_count(node: Node) -> int:
    return len(node._input_metadata)


def inside_functorch() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether this is a wrapper of `torch.func`, which looks plain whatever it holds."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    """What a wrapper of `torch.func` holds, if its transform has returned; else the tensor itself."""
    while (inner := torch._C._functorch.unwrap_if_dead(tensor)) is not tensor:
        tensor = inner
    return tensor


def innermost(tensor: torch.Tensor) -> torch.Tensor:
    """What all wrappers of `torch.func` hold, for a look at its kind."""
    while is_transformed(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def outside_functorch() -> contextlib.AbstractContextManager[Any]:
    """For work on tensors that no transform has wrapped, which are constants to it."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()


def is_batched_gradient(grad: torch.Tensor | None) -> bool:
    """Whether `is_grads_batched` has hidden a first dim of this tensor."""
    return grad is not None and torch._C._functorch.is_legacy_batchedtensor(grad)


def _batch_level() -> int:
    torch._C._vmapmode_increment_nesting()
    return torch._C._vmapmode_decrement_nesting()


def with_batch_shown(grad: torch.Tensor) -> torch.Tensor:
    with no_torch_function():
        return torch._remove_batch_dim(grad, _batch_level(), 1, 0)


def with_batch_hidden(grads: torch.Tensor) -> torch.Tensor:
    with no_torch_function():
        return torch._add_batch_dim(grads, 0, _batch_level())


def saved_tensor_hooks() -> tuple[Function, Function] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Take away, for the block, hooks such as those of activation checkpointing."""
    autograd: Any = torch._C._autograd
    taken = []
    while (hooks := saved_tensor_hooks()) is not None:
        taken.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(taken):
            autograd._push_saved_tensors_default_hooks(*hooks)


def inside_ddp() -> bool:
    return DistributedDataParallel._get_active_ddp_module() is not None


def hide_from_ddp(module: torch.nn.Module, names: Sequence[str]) -> None:
    if names:  # in one place DDP puts a dot before the names of the root's own parameters
        hidden = {*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *names, *(f".{name}" for name in names)}
        vars(module)["_ddp_params_and_buffers_to_ignore"] = sorted(hidden)


def is_fsdp(module: torch.nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Compiling


def inside_compiled() -> bool:
    """Whether a compiled function is running, also where a break in its graph has left this code to Python."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def is_capturing_graph() -> bool:
    return torch.version.cuda is not None and torch.cuda.is_current_stream_capturing()


def stands_for_float(placeholder: torch.fx.Node) -> bool:
    example = placeholder.meta.get("example_value")
    return isinstance(example, torch.Tensor) and getattr(example, "item_memo", None) is not None and example.is_cpu


def is_inductor(backend: Any) -> bool:
    return getattr(backend, "_compiler_name", None) == "inductor"


def trace_ops(function: Callable[..., Any], examples: Sequence[torch.Tensor]) -> torch.fx.GraphModule:
    """The ops that `function` runs on plain tensors like `examples`, without running any."""
    from torch.fx.experimental.proxy_tensor import make_fx

    mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
    with mode, torch.autograd.set_multithreading_enabled(False):
        fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in examples]
        return make_fx(function, _error_on_data_dependent_ops=False)(*fakes)


def data_dependent_errors() -> tuple[type[Exception], ...]:
    """What reading the values of a traced tensor raises."""
    from torch._subclasses import fake_tensor

    return fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException


@contextlib.contextmanager
def as_written() -> Iterator[None]:
    """The state that a traced graph runs in: its casts and its derivative are part of it already."""
    with no_torch_function(), torch.no_grad(), torch._C._DisableAutocast():
        yield


def in_traced_order() -> contextlib.AbstractContextManager[Any]:
    """Keep Inductor from moving kernels to their first use, which would take them past the wait for a message."""
    from torch._inductor import config

    return config.patch(reorder_for_locality=False, reorder_for_peak_memory=False)


# Kernels


def attention_backend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, causal: bool) -> SDPBackend:
    """The kernel that `scaled_dot_product_attention` would take."""
    return SDPBackend(torch._fused_sdp_choice(q, k, v, mask, 0.0, causal))


flex_attention: Function = torch.ops.higher_order.flex_attention  # what dynamo makes of the public function


def parts_of_block_mask(mask: Sequence[Any]) -> tuple[list[torch.Tensor], Sequence[int], Function]:
    """Of a mask as that op gets it: the counts and columns of partial and full blocks, their size, and its function."""
    return [tensor for tensor in mask[2:6] if tensor is not None], mask[-3:-1], mask[-1]


@contextlib.contextmanager
def indexing_under_vmap() -> Iterator[None]:
    """In the block, `table[i]` takes a batched scalar `i` for an index, and does not try to read its value."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    with with_torch_function(), TransformGetItemToIndex():
        yield


def first_attention_backend() -> SDPBackend:
    """The first in the order that `sdpa_kernel(..., set_priority=True)` changes."""
    return SDPBackend(torch._C._get_sdp_priority_order()[0])


def elementwise_kernel(source: str, device: torch.device) -> Callable[..., torch.Tensor] | None:
    """A C++ function of scalars as one CUDA kernel on tensors, compiled at its first call. None on other devices."""
    is_available = device.type == "cuda" and torch.version.cuda is not None and not (is_tracing() or recording())
    return _jiterated(source) if is_available else None


@functools.cache
def _jiterated(source: str) -> Callable[..., torch.Tensor]:
    from torch.cuda.jiterator import _create_jit_fn

    return _create_jit_fn(source)


def with_visible_inner_calls(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that does not offer itself to `__torch_function__` again."""
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    twin = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def with_lazy_bits(function: Callable[..., Any]) -> Callable[..., Any]:
    """Python dispatch switches off the handling of lazy conjugates, on which kernels that call `.conj()` rely."""

    def run(*args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for key in (_Key.Conjugate, _Key.Negative, _Key.ZeroTensor):
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
            return function(*args)

    return run


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """The public `cudnn.flags` would also reset all other flags."""
    enabled = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(enabled)


@contextlib.contextmanager
def without_onednn() -> Iterator[None]:
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(enabled)


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """The state that rules run in, for the code that reaches pieces from outside the dispatcher."""
    with no_torch_function(), torch._C._AutoDispatchBelowAutograd(), torch._C._DisableAutocast():
        yield


def untracked_views() -> contextlib.AbstractContextManager[Any]:
    """Views do not know their base in the block, and writes are not counted."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_Key.ADInplaceOrView))


def all_gather(result: torch.Tensor, share: torch.Tensor, **options: Any) -> Any:
    """An all-gather into one tensor. Torch 2.13 has renamed it, and warns of the old name."""
    name = "all_gather_single" if hasattr(torch.distributed, "all_gather_single") else "all_gather_into_tensor"
    return getattr(torch.distributed, name)(result, share, **options)


def reduce_scatter(result: torch.Tensor, shares: torch.Tensor, **options: Any) -> Any:
    """A reduce-scatter from one tensor, likewise."""
    name = "reduce_scatter_single" if hasattr(torch.distributed, "reduce_scatter_single") else "reduce_scatter_tensor"
    return getattr(torch.distributed, name)(result, shares, **options)
