"""`split="auto"`: a model's large tensors take the cut of what they first meet.

Which cut that is shows only in a forward pass, and behind views and casts. So the first call is preceded by a trial, in
which a lazy tensor stands in for each of them, and notes the piece that it is asked for. Then they are cut, before
autograd has seen them, and all other weights stay plain.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from .. import errors
from .._torch import private
from ..autograd import functions
from ..autograd.factories import largest_input
from ..comm import collectives
from ..comm.mesh import MeshInfo, is_playing, mesh_info
from ..layout.cut import Axes, Layout, Split
from ..layout.recut import even_split
from ..ops.common import relaid
from ..tensor import foreign
from ..tensor.base import ShardTensorBase, spec, wrap
from ..tensor.lazy import LazyShard, Recipe
from ..tensor.spec import Spec, TensorMeta, copy_form, spec_of
from ..tensor.storage import ShardStorage
from . import module_state
from .sharding import split_in_place, split_weight

AUTO = "auto"
PENDING = "_domain_parallel_auto"  # an attribute of a module whose tensors are yet to be cut
NEGLIGIBLE = 128  # times smaller than the input, a tensor is not worth cutting
WORTH_A_MOVE = 8  # times smaller than the operand that it multiplies, a weight is still cut by its batch dim

# Their weights are the same for every position.
POINTWISE_LAYERS = nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention, nn.RNNBase

logger = logging.getLogger("domain_parallel")


def _domain_cuts(layout: Layout, mesh: MeshInfo) -> list[Split]:
    return [split for split in layout.splits if not split.sole and mesh.data_axis not in split.axes]


def domain_size(field: Spec) -> float:
    """The number of elements from which a tensor counts as being as large as the domain of `field`."""
    dims = {split.dim for split in _domain_cuts(field.layout, field.mesh) if split.dim is not None}
    return max(math.prod(field.shape[dim] for dim in dims), field.layout.numel / NEGLIGIBLE) if dims else math.inf


def large_tensors(module: nn.Module, size: float, of_layers: float = math.inf) -> Iterator[tuple[str, Tensor]]:
    """The plain tensors of a module with `size` elements or more; the weights of pointwise layers with `of_layers`."""
    for name, owner, tensor in module_state.tensors_of(module):
        if not isinstance(tensor, ShardTensorBase | DTensor) and tensor.layout == torch.strided:
            is_weight = isinstance(tensor, nn.Parameter) and isinstance(owner, POINTWISE_LAYERS)
            if TensorMeta.of(tensor).stored >= (of_layers if is_weight else size):
                yield name, tensor


class _Trial(private.TorchDispatchMode):
    """Finds the first cut that each stand-in is asked for."""

    is_running: ClassVar[bool] = False  # then a model within the one on trial has only copies, and must wait

    def __init__(self, mesh: MeshInfo) -> None:
        super().__init__()
        self.mesh, self.cuts, self.leaves = mesh, dict[Tensor, Layout](), set[LazyShard]()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        _Trial.is_running = True
        try:
            with self:
                yield
        finally:
            _Trial.is_running = False
            self.leaves.clear()  # they refer to the trial, and would keep the whole tensors until a collection

    def stand_in(self, tensor: Tensor) -> Tensor:
        values, whole = tensor.detach().resolve_conj().resolve_neg(), self.mesh.whole(tensor.shape)

        def recipe_for(wanted: Layout) -> Recipe:
            if splits := _domain_cuts(wanted, self.mesh):
                self.cuts.setdefault(tensor, whole.with_splits(splits))
            return Recipe((), lambda: values, whole)

        self.leaves.add(lazy := LazyShard(self.mesh, whole, recipe_for))
        return wrap(ShardStorage(spec_of(copy_form(TensorMeta.of(values)), whole, self.mesh, True, True), None, lazy))

    def _cuts_by_mode(self, weights: Spec, axes: Axes) -> Iterator[Layout]:
        """Even cuts of dim 0, the best first. It may stand for several dims of a stand-in, of which one can be cut."""
        modes = weights.shape[0]
        for some in (axes[:count] for count in range(len(axes), 0, -1)):
            for rows in (rows for rows in range(modes, 1, -1) if modes % rows == 0):
                if 0 not in (cut := even_split(self.mesh.shape, some, 0, rows)).sizes:
                    yield weights.layout.with_splits(
                        [cut._replace(bounds=tuple(b * modes // rows for b in cut.bounds))]
                    )

    def _by_mode(self, weights: Tensor, other: Tensor) -> Tensor:
        """Cut a stand-in with a matrix for each mode by mode. The cut of the other operand may ask for it whole."""
        if not (isinstance(weights, ShardTensorBase) and isinstance(other, ShardTensorBase)):
            return weights
        ours, theirs = spec(weights), spec(other)
        if not ours.deferred or ours.layout.splits or not ours.form.strides[0] or theirs.mesh is not self.mesh:
            return weights
        if WORTH_A_MOVE * ours.layout.numel < theirs.layout.numel or (theirs.layout.spreads(0) and _is_even(theirs)):
            return weights
        graph = weights._value.as_lazy()
        for cut in self._cuts_by_mode(ours, tuple(a for a in theirs.layout.split_axes if a != self.mesh.data_axis)):
            if any(node in self.leaves and wanted.splits for node, wanted in graph.requests(cut)):
                return relaid(weights, cut)
        return weights

    def __torch_dispatch__(self, func: private.Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.no_torch_function():
            if func is torch.ops.aten.bmm.default:
                with private.below_autograd():
                    args = self._by_mode(*args), self._by_mode(*reversed(args))
            return func(*args, **kwargs or {})


def _is_even(operand: Spec) -> bool:
    """Whether its pieces are about alike. The first few modes of a spectrum lie on the first few ranks."""
    parts = math.prod(split.parts for split in operand.layout.splits)
    return operand.layout.largest_numel * parts <= 1.5 * operand.layout.numel


class AutoSplit:
    """A hook on a model and on its modules, since a solver may have no `forward` of its own but call theirs."""

    def __init__(self, root: nn.Module) -> None:
        self.root, self._handles = root, dict[nn.Module, RemovableHandle]()
        self._hook([inner for _, inner in module_state.owners(root)])

    def _hook(self, modules: Sequence[nn.Module]) -> None:
        self._handles |= {m: m.register_forward_pre_hook(self, prepend=True, with_kwargs=True) for m in modules}
        vars(self.root)[PENDING] = self

    def __call__(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        # Dynamo skips this frame, but would trace those below it, and hold on to the parameters.
        is_watched = torch.compiler.is_compiling() or private.inside_compiled()
        (torch.compiler.disable(self._first_call) if is_watched else self._first_call)(module, args, kwargs)

    def _first_call(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if _Trial.is_running or module not in self._handles:
            return
        if private.inside_functorch() or module_state.has_borrowed_parameters(module):
            return
        if any(map(foreign.kind_of, private.pytree.tree_leaves((args, kwargs)))):
            args, kwargs = private.pytree.tree_map_only(tuple(foreign.KINDS), functions.adopted, (args, kwargs))
        if (field := largest_input((args, kwargs))) is None:
            return
        with _outside_checkpoint():
            lines = self.settle(module, field, args, kwargs)
        if lines and not any(field.mesh.me):
            logger.warning("\n  ".join([f'split="auto" has cut these tensors of {type(self.root).__name__}:', *lines]))

    def _try(self, module: nn.Module, field: Spec, args: Any, kwargs: Any) -> dict[Tensor, Layout]:
        trial, is_sharded = _Trial(field.mesh), any(map(private.is_fsdp, self.root.modules()))
        aliased = module_state.aliased(self.root)  # once cut, they would no longer see each other's writes
        large = (tensor for _, tensor in large_tensors(module, domain_size(field)) if tensor not in aliased)
        stand_ins = {t: trial.stand_in(t) for t in large if not (is_sharded and isinstance(t, nn.Parameter))}
        if not stand_ins:
            return {}
        with (
            module_state.untouched(module, (args, kwargs), stand_ins, field.mesh.device) as (args, kwargs),
            torch.set_grad_enabled(torch.is_grad_enabled() and not is_sharded),  # FSDP2 would await a backward pass
            errors.listening(lambda gather: None),  # the real call reports them
            trial.running(),
        ):
            module(*args, **kwargs)
        return trial.cuts

    def settle(self, module: nn.Module, field: Spec, args: Any, kwargs: Any) -> list[str]:
        """Cut the tensors of `module` for a call with these arguments. Gives a line on each."""
        if private.inside_ddp():
            raise errors.LayoutError(
                'split="auto" cuts tensors in the first call, and DistributedDataParallel has taken them already. '
                "Call the model once before you wrap it, or give the mesh a data axis instead."
            )
        hooked = [inner for inner in module.modules() if inner in self._handles]
        for inner in hooked:
            self._handles.pop(inner).remove()
        if not self._handles:
            del vars(self.root)[PENDING]
        tracking = torch.is_grad_enabled()
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(tracking):
                cuts = self._try(module, field, args, kwargs)
                named = [(name, tensor) for name, _, tensor in module_state.tensors_of(self.root) if tensor in cuts]
                lines = [f"{name}: {cuts[tensor]}" for name, tensor in named]
                _require_same_in_replicas(field.mesh, lines)
                _cut(self.root, named, cuts, field.mesh)
        except BaseException:
            self._hook(hooked)  # the next call tries again
            raise
        return lines


@contextlib.contextmanager
def _outside_checkpoint() -> Iterator[None]:
    """Activation checkpointing counts saved tensors, and its selective form ops. Its second pass has no trial."""
    has_modes = private.saved_tensor_hooks() is not None and not is_playing()  # a dry run needs its own mode
    with private.without_saved_tensor_hooks(), private.outside_tracing() if has_modes else contextlib.nullcontext():
        yield


def _require_same_in_replicas(mesh: MeshInfo, lines: list[str]) -> None:
    root = mesh_info(private.root_of(mesh.device_mesh))
    if root is not mesh and root.data_axis is not None and not collectives.is_same_on_all(root, lines):
        raise errors.LayoutError(
            'split="auto" would cut the tensors of the data-parallel replicas differently, since their first samples '
            "are cut differently. Give all the same cut, or name the tensors and their sizes in split=."
        )


def _cut(root: nn.Module, named: list[tuple[str, Tensor]], cuts: Mapping[Tensor, Layout], mesh: MeshInfo) -> None:
    """What is trained stays the object that its optimizer knows. Other tensors are replaced: a cache may share them."""
    others = {}
    for name, tensor in named:
        if not ((tensor.is_leaf and tensor.requires_grad) or isinstance(tensor, nn.Parameter)):
            others[tensor] = split_weight(tensor, cuts[tensor], mesh)
            continue
        try:
            split_in_place(tensor, cuts[tensor], mesh)
        except RuntimeError as error:
            raise errors.LayoutError(
                f'split="auto" cannot cut {name}, since a view, a graph or a compiled function refers to it. '
                "Call the whole model once before you compile it or use its parameters."
            ) from error
    module_state.replace(root, others)
    module_state.hide_split_from_ddp(root)


def settle(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """Do now, without a word, what the first call would. Gives a line on each tensor that is cut."""
    hook, field = vars(model).get(PENDING), largest_input((args, kwargs))
    return hook.settle(model, field, args, kwargs) if hook and field else []
