"""The public face of a tensor that is cut into pieces."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from .._torch import patches, private
from ..autograd import agreement, engine, functions, torch_function
from ..comm import transport
from ..comm.mesh import mesh_info
from ..dispatch import saved_specs
from ..dispatch.fallback import is_gather, report
from ..dispatch.torch_dispatch import dispatch
from ..errors import LayoutError, needs_memory, note_gather
from ..layout.cut import Coordinate, Layout, along
from ..tensor import foreign, serialization
from ..tensor.base import ShardTensorBase, wrap
from ..tensor.from_local import layout_of_pieces
from ..tensor.placements import ParsedPlacements, is_shard, placements_of, requested
from . import handlers
from .rules import register_rule
from .tensor_spec import ShardTensorSpec, TensorMeta


class ShardTensor(ShardTensorBase):
    """A tensor whose pieces, of any sizes, lie on the ranks of a mesh. Every rank must run the same ops on it."""

    def __new__(cls, *args: Any, **kwargs: Any) -> ShardTensor:
        raise TypeError("make a ShardTensor with shard(), scatter_tensor() or ShardTensor.from_local()")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = torch_function.call(func, args, kwargs or {})
        if saved_specs.state.last_op is not None:
            saved_specs.attach()
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if agreement.state.watches_ops:
            return agreement.watched(dispatch, func, args, kwargs or {})
        return dispatch(func, args, kwargs or {})

    @staticmethod
    def from_local(
        local_tensor: torch.Tensor,
        device_mesh: DeviceMesh,
        placements: Sequence[Placement] | None = None,
        sharding_shapes: str | Mapping[int, Sequence[Sequence[int]]] = "infer",
        global_shape: Sequence[int] | None = None,
    ) -> ShardTensor:
        """Join the pieces that the ranks hold, sharing their memory. Differentiable.

        `sharding_shapes` is "infer" (the ranks exchange their shapes), "chunk" (the cut of `torch.chunk`; needs
        `global_shape`), or for each split mesh axis the shapes of the pieces along it.
        """
        if isinstance(local_tensor, ShardTensorBase) and local_tensor._value.spec.loose:
            local_tensor = functions.to_plain(local_tensor)
        is_split = isinstance(local_tensor, ShardTensorBase | DTensor) or foreign.kind_of(local_tensor)
        if is_split or not isinstance(local_tensor, torch.Tensor):
            raise TypeError(f"from_local takes this rank's piece as a plain tensor, not {type(local_tensor).__name__}")
        mesh = mesh_info(device_mesh)
        placements = [Replicate()] * len(mesh.shape) if placements is None else placements
        layout = layout_of_pieces(mesh, local_tensor, placements, sharding_shapes, global_shape)
        transport.current.handed(mesh, layout, local_tensor)
        mesh.note_cuts(layout)
        scale = ParsedPlacements(mesh, placements, len(layout.shape)).scale
        return functions.from_local(
            (local_tensor if scale == 1 else local_tensor * scale).to(mesh.device), layout, mesh
        )

    @staticmethod
    def from_dtensor(dtensor: DTensor) -> ShardTensor:
        """The same pieces, of a DTensor or of PhysicsNeMo's ShardTensor. Differentiable; sends nothing."""
        if not isinstance(result := functions.adopted(dtensor), ShardTensor):
            raise TypeError(f"from_dtensor takes a DTensor, not {type(dtensor).__name__}. Use shard() or from_local().")
        return result

    register_function_handler = staticmethod(handlers.register_function_handler)
    register_named_function_handler = staticmethod(handlers.register_named_function_handler)

    @staticmethod
    def register_dispatch_handler(op: Any, handler: Callable[..., Any]) -> None:
        """Call `handler` with the arguments of `op`, in its place and below autograd. See `register_rule`."""
        register_rule(op, handler)

    def to_dtensor(self) -> DTensor:
        """A DTensor, recut like `torch.chunk` along the same dims. Differentiable."""
        return functions.to_dtensor(self, self._value.spec.mesh, self._plain_placements)

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> torch.Tensor:
        """This rank's piece. Its gradient is taken to be laid out alike, or as `grad_placements` says."""
        return functions.to_local(self, self._grad_layout(grad_placements, self._layout))

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> torch.Tensor:
        """The whole tensor, on every rank. Differentiable."""
        if (spec := self._value.peek()).loose:
            return functions.to_plain(self).clone()
        if is_gather(spec):
            note_gather("full_tensor", spec.layout, spec.nbytes)
        return functions.to_plain(self, self._grad_layout(grad_placements, self._layout.whole))

    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        *,
        async_op: bool = False,
    ) -> ShardTensor:
        """The same values under other placements, on this mesh or on any other. Differentiable.

        On the same mesh, dims that stay split keep their cut, and `[Replicate()]` stands for all domain axes. On
        another they are cut like `torch.chunk`. The move is complete on return, whatever `async_op` says.
        """
        mesh = self._value.spec.mesh if device_mesh is None else mesh_info(device_mesh)
        if mesh is not self._value.spec.mesh:
            layout = requested(mesh, self._plain_placements if placements is None else placements, tuple(self.shape))
            mesh.note_cuts(layout)
            result = functions.redistributed(self, layout, mesh)
        else:
            result = self if placements is None else functions.redistributed(self, self._layout_for(placements), mesh)
        if result is not self:
            result._value.keeps_layout = True
            if is_gather(spec := self._value.peek()) and not result._layout.splits:
                note_gather("redistribute", spec.layout, spec.nbytes)
        return result

    @property
    def device_mesh(self) -> DeviceMesh:
        return self._value.spec.mesh.device_mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        return placements_of(self._layout)

    def offsets(self, mesh_dim: int | None = None) -> Any:
        """For each mesh axis, or for one: where this rank's piece begins in the dim that the axis splits."""
        layout, me = self._layout, self._coordinate
        offsets = [0] * len(me)
        for split in (split for split in layout.splits if split.dim is not None):
            start, corner = 0, [0] * len(me)
            for axis in split.axes:  # several axes add up, the outer first
                corner[axis] = me[axis]
                offsets[axis] = layout.span(split, tuple(corner)).start - start
                start += offsets[axis]
        return tuple(offsets) if mesh_dim is None else offsets[mesh_dim]

    def sharding_shapes(self, mesh_dim: int | None = None) -> Any:
        """For each split mesh axis, or for one: the shapes of the pieces along it, through this rank."""
        layout = self._layout

        def shapes(axis: int) -> tuple[torch.Size, ...]:
            return tuple(torch.Size(layout.local_shape(c)) for c in along(layout.mesh, (axis,), self._coordinate))

        return {axis: shapes(axis) for axis in layout.split_axes} if mesh_dim is None else shapes(mesh_dim)

    @property
    def _spec(self) -> ShardTensorSpec:
        """Code written for DTensor and PhysicsNeMo reads this."""
        meta, local = TensorMeta(self.shape, self.stride(), self.dtype), torch.Size(self._value.peek().local_shape)
        shapes = tuple(self.sharding_shapes().items())
        return ShardTensorSpec(self.device_mesh, self.placements, meta, local, shapes, self.offsets())

    @property
    def _local_tensor(self) -> torch.Tensor:
        """Code written for DTensor and PhysicsNeMo reads this."""
        return functions.to_local(self).detach()

    @property
    def _coordinate(self) -> Coordinate:
        """This rank's, or the first one for a rank outside the mesh."""
        return tuple(max(index, 0) for index in self._value.spec.mesh.me)

    @property
    def _layout(self) -> Layout:
        return self._value.peek().layout

    @property
    def _plain_placements(self) -> tuple[Placement, ...]:
        """The dims that are split, as `Shard`."""
        dims = {axis: split.dim for split in self._layout.splits for axis in split.axes if split.dim is not None}
        return tuple(Shard(dims[axis]) if axis in dims else Replicate() for axis in range(len(self._layout.mesh)))

    def _layout_for(self, placements: Sequence[Placement]) -> Layout:
        layout, mesh = self._layout, self._value.spec.mesh
        if isinstance(placements, Sequence) and list(placements) == [Replicate()]:  # as in models for 1-D meshes
            placements = [p if axis == mesh.data_axis else Replicate() for axis, p in enumerate(self.placements)]
        shards = ParsedPlacements(mesh, placements, len(layout.shape)).shards
        kept = (s for s in layout.splits if is_shard(layout, s) and shards.get(s.dim or 0) == s.axes)
        return requested(mesh, placements, layout.shape, {split.dim or 0: split.sizes for split in kept})

    def _grad_layout(self, placements: Sequence[Placement] | None, held: Layout) -> Layout | None:
        layout = None if placements is None else self._layout_for(placements)
        if layout is not None and layout.splits != held.splits:
            raise LayoutError(f"grad_placements {placements} must split the same dims as the tensor ({held}).")
        return layout

    # These would each cost a round through __torch_function__.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self._value.spec.form.shape)

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._value.spec.form.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._value.spec.form.dtype

    # These read a tensor's memory directly.

    def _whole_for(self, purpose: str) -> torch.Tensor:
        if is_gather(spec := self._value.peek()):
            report(purpose, spec, "returns all values")
        return functions.to_plain(self)

    def tolist(self) -> Any:
        return self._whole_for("tolist").tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """The whole tensor. That of a split one is a copy, and read-only, since a write to it would be lost."""
        with private.below_autograd():
            (value := self._value.fresh()).reduce_partial()
        if (
            not value.spec.mesh.outside
            and not (value.root or value).spec.layout.splits
            and not value.spec.layout.splits
        ):
            return functions.to_local(self).numpy(force=force)
        array = self._whole_for("numpy").numpy(force=force)
        array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = self.numpy()
        return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))

    def data_ptr(self) -> int:
        """The address of the values, if each rank holds them all as the shape and the strides say."""
        if private.is_staging(caller := sys._getframe(1)):
            return 0
        if not private.is_torchs_key(caller) and self._layout != self._layout.whole:
            raise needs_memory("data_ptr()", self._layout)
        with torch.no_grad():
            piece = self.to_local()
        is_alike = all(a == b for a, b, size in zip(piece.stride(), self.stride(), self.shape) if size > 1)
        if not (is_alike or private.is_torchs_key(caller)):
            raise needs_memory("data_ptr()", self._layout)
        return piece.data_ptr()

    def const_data_ptr(self) -> int:
        return self.data_ptr()

    def __dlpack__(self, **options: Any) -> Any:  # type: ignore[override]
        return self._plain_for("DLPack").__dlpack__(**options)

    @property
    def __cuda_array_interface__(self) -> Any:
        """CuPy, Numba and Warp would pair the address of the piece with the shape of the whole."""
        if not self.is_cuda:
            raise AttributeError("a tensor on the CPU has no __cuda_array_interface__")
        return self._plain_for("__cuda_array_interface__").__cuda_array_interface__

    def apply_(self, callable: Any) -> torch.Tensor:
        self._plain_for("apply_").apply_(callable)
        return self

    def share_memory_(self) -> torch.Tensor:
        self._plain_for("share_memory_").share_memory_()
        return self

    def _plain_for(self, purpose: str) -> torch.Tensor:
        if not self._value.peek().loose:
            raise needs_memory(purpose, self._layout)
        return functions.to_plain(self)

    # torch.tensor([loss, ...]) calls these with Python dispatch switched off.

    def item(self) -> Any:
        if self._layout.numel != 1:
            raise RuntimeError(f"a Tensor with {self._layout.numel} elements cannot be converted to Scalar")
        with private.below_autograd():
            return self._value.scalar().item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self._layout.numel != 1 or self.dtype.is_floating_point or self.dtype.is_complex:
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return int(self.item())

    def __format__(self, format_spec: str) -> str:
        """A scalar is its number if that is at hand, or if a format such as `.3f` asks for it."""
        as_number = self.ndim == 0 and (format_spec or self._value.is_known)
        return format(self.item() if as_number else repr(self), format_spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """Sends nothing, so one rank may print alone."""
        value, spec = self._value, self._value.peek()
        text = f"ShardTensor({spec.layout}, {spec.dtype}, on {spec.mesh}"
        if spec.deferred or (value.root is not None and value.version != value.root.version):
            return text + ")"
        with private.below_autograd():
            return f"{text}, this rank's {'share' if spec.layout.partial else 'piece'}: {value.read(spec.layout)!r})"

    # What torch.distributed.checkpoint asks of a tensor. Its module is slow to import.

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        from ..tensor.dcp import write_items

        return write_items(self, fqn)

    def __create_chunk_list__(self) -> list[Any]:
        from ..tensor.dcp import chunks_of

        return chunks_of(self)

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        from ..tensor.dcp import chunk_at

        return chunk_at(self, index)

    def __copy__(self) -> ShardTensor:
        twin: Any = wrap(self._value).requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardTensor:
        """Tensors that share their memory and are copied together go on sharing it, as in torch."""
        if not self.is_leaf:
            raise RuntimeError("only leaves of the autograd graph support deepcopy; use .clone() or .detach()")
        root = self._value.root or self._value
        with private.below_autograd():
            if id(root) not in memo:
                memo[id(root)] = root.cloned_root()
            twin: Any = wrap(self._value.retaken(memo[id(root)]))
        twin.requires_grad_(self.requires_grad)
        memo[id(self)] = twin
        twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy({name: v for name, v in vars(self).items() if name != "_value"}, memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Sends nothing: each rank saves its own piece, and a replica is saved as a plain tensor."""
        piece = self.detach().to_local()  # type: ignore[attr-defined]
        if self._layout == self._layout.whole:
            return piece.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)
        if self._layout.partial:  # its share may be wider than its dtype
            with private.below_autograd():
                piece = self._value.read(self._layout)
        return serialization.reduced(piece, self._value.spec, self.requires_grad)


ShardTensorBase._public = ShardTensor
patches.wrap_engine(engine.run_backward)
patches.guard_data_setter(ShardTensor)
patches.export_by_protocol(ShardTensor)
