"""The signed distance from points, plain or split, to a triangle surface that every rank holds."""

from __future__ import annotations

import atexit
import functools

import numpy as np
import torch

from .._torch import private
from ..autograd import functions
from ..dispatch import saved_specs
from ..dispatch.fallback import is_gather, layout_like, report
from ..dispatch.plans import direct
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.indexing import covering
from ..layout.recut import vacate
from ..ops.common import piece_of, whole_of
from ..tensor.base import ShardTensorBase, spec, wrap_piece
from ..tensor.spec import Spec
from .clouds import adopted
from .surface import Surface

Tensor = torch.Tensor

NAME = "signed_distance"
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64, torch.uint64)


def signed_distance(vertices: Tensor, faces: Tensor, points: Tensor) -> Tensor:
    """The distance from `points` (..., 3) to the triangles `faces` (F, 3) of `vertices` (V, 3), negative inside.

    The result has the shape `points.shape[:-1]`, and the points' dtype, device and cut. Each rank measures its own
    points against the whole surface, on the CPU in float64, so a split surface is gathered. The result is
    differentiable in the points and in the vertices; on the surface, its gradient is a face's outward normal.

    Inside is where the surface covers at least half of all directions, however its faces are oriented. So small holes
    do no harm, a half-model is closed by its plane of symmetry, and a flat sheet has no inside. Close a surface that
    is open in several planes, such as a quarter-model, first.
    """
    vertices, faces = adopted(NAME, "vertices", vertices), adopted(NAME, "faces", faces)
    _check(vertices, faces, points)
    for part in (vertices, faces):
        if isinstance(part, ShardTensorBase) and is_gather(spec(part)):
            report(NAME, spec(part), "searches the whole surface for each point")
    points = _with_whole_points(functions.adopted(points))
    if not isinstance(points, ShardTensorBase):
        vertices, faces = functions.to_plain(vertices), functions.to_plain(faces)
    vertices, faces = vertices.to(points.device), faces.to(points.device)
    tracked = any(map(_is_tracked, (vertices, points)))
    distances, *nearest = _op()(vertices.detach(), faces, points.detach(), tracked)
    outside = isinstance(distances, ShardTensorBase) and spec(distances).mesh.outside
    if not outside and bool(distances.isnan().any()):
        raise ValueError(f"{NAME}: some coordinates of points are NaN or infinite. Drop those points first.")
    if tracked:
        again = _recomputed(vertices.double(), points.double(), distances.sign(), *nearest)
        distances = distances + (again - again.detach())
    return distances.to(points.dtype)


def _check(vertices: Tensor, faces: Tensor, points: Tensor) -> None:
    """What needs no values. `Surface` checks the rest."""
    if not isinstance(points, Tensor):
        raise TypeError(f"{NAME}: points must be a tensor, not {type(points).__name__}.")
    for name, tensor, wanted, fits in (
        ("vertices", vertices, "real, of shape (V, 3)", vertices.ndim == 2 and not vertices.is_complex()),
        (
            "faces",
            faces,
            "integers of shape (F, 3), a row for each triangle",
            faces.ndim == 2 and faces.dtype in INTEGERS,
        ),
        ("points", points, "floats of shape (..., 3)", points.is_floating_point()),
    ):
        if not fits or tensor.shape[-1:] != (3,):
            raise ValueError(f"{NAME}: {name} must be {wanted}, but are {tensor.dtype} of shape {tuple(tensor.shape)}.")


def _is_tracked(tensor: Tensor) -> bool:
    has_tangent = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    return has_tangent or (torch.is_grad_enabled() and tensor.requires_grad)


def _with_whole_points(points: Tensor) -> Tensor:
    """The points under a cut that keeps each one's coordinates together.

    Lazy ones take the cut of the model's input, or else an even one, since every rank would otherwise measure them all.
    """
    if not isinstance(points, ShardTensorBase):
        return points
    present, last = spec(points), points.ndim - 1
    mesh, layout = present.mesh, vacate(present.layout.complete, [last])
    if present.deferred:
        field = getattr(saved_specs.state.forward, "field", None)
        if field is not None and field.mesh is mesh:
            like = layout_like(layout.shape[:-1], [field.layout.complete]).splits
            layout = layout.refined_by(s for s in like if s.dim is not None and mesh.data_axis not in s.axes)
        layout = covering(layout, mesh.domain_axes, range(last), present.hints, sole=False)
    return functions.redistributed(points, layout, mesh)


def _recomputed(vertices: Tensor, points: Tensor, signs: Tensor, corners: Tensor, is_above: Tensor) -> Tensor:
    """The distance to the plane or the edge that the search has found, for its derivatives of any order."""
    a, b, c = vertices[corners].unbind(-2)
    offset, edge = points - a, b - a
    normal = torch.linalg.cross(edge, c - a)
    to_plane = (offset * normal).sum(-1) / torch.linalg.vector_norm(normal, dim=-1)
    along = ((offset * edge).sum(-1, keepdim=True) / edge.square().sum(-1, keepdim=True)).clamp(0, 1)
    from_edge = (offset - along * edge).masked_fill(is_above[..., None], 1)  # a norm has no derivative at 0
    return torch.where(is_above, to_plane, signs * torch.linalg.vector_norm(from_edge, dim=-1))


@functools.lru_cache(maxsize=1)
def _surface(vertices: bytes, faces: bytes) -> Surface:
    """The latest surface is kept, by its values, since a model may ask for the same one in every step."""
    try:
        return Surface(np.frombuffer(vertices).reshape(-1, 3), np.frombuffer(faces, np.int64).reshape(-1, 3))
    except ValueError as error:
        raise ValueError(f"{NAME}: {error}") from None


atexit.register(_surface.cache_clear)  # libigl would print the trees that are left as leaks


def _unset(vertices: Tensor, faces: Tensor, points: Tensor, with_nearest: bool) -> list[Tensor]:
    """Tensors for the fields of `Nearest`, or for the distances alone."""
    each = points.shape[:-1]
    forms = [(each, torch.float64), (points.shape, torch.int64), (each, torch.bool)]
    return [points.new_empty(shape, dtype=dtype) for shape, dtype in forms[: 3 if with_nearest else 1]]


def _kernel(vertices: Tensor, faces: Tensor, points: Tensor, with_nearest: bool) -> list[Tensor]:
    surface = _surface(vertices.double().numpy(force=True).tobytes(), faces.long().numpy(force=True).tobytes())
    queries = points.cpu().double().numpy(force=True).reshape(-1, 3)
    found = surface.nearest(queries) if with_nearest else [surface.signed_distance(queries)]
    results = _unset(vertices, faces, points, with_nearest)
    return [result.copy_(torch.from_numpy(array).view(result.shape)) for result, array in zip(results, found)]


@functools.cache
def _op() -> private.Op:
    """The search as an op: it has shapes without values, which `explain` needs, and is opaque to `torch.func`."""
    name = "domain_parallel::signed_distance"
    torch.library.define(name, "(Tensor vertices, Tensor faces, Tensor points, bool with_nearest) -> Tensor[]")
    torch.library.impl(name, "CompositeExplicitAutograd", _kernel)
    torch.library.register_fake(name, _unset)
    op = torch.ops.domain_parallel.signed_distance.default
    rule(op)(_on_pieces)
    return op


def _on_pieces(call: Call, vertices: Spec, faces: Spec, points: Spec, with_nearest: bool) -> OpPlan:
    """A rank without points runs the kernel too, so that a bad surface raises on all."""
    mesh, layout, forms = call.mesh, points.layout.complete, [form for form in call.results if form]

    def run(vertices: Tensor, faces: Tensor, points: Tensor, with_nearest: bool) -> list[Tensor]:
        kernel = _unset if mesh.outside else call.op
        piece = piece_of(points, layout, mesh)
        if piece.shape[-1] != 3:  # this rank holds nothing of the tensor
            piece = piece.new_empty(0, 3)
        pieces = kernel(whole_of(vertices, mesh), whole_of(faces, mesh), piece, with_nearest)
        return [wrap_piece(p, layout.with_splits(layout.splits, form.shape), mesh) for p, form in zip(pieces, forms)]

    return direct(run)
