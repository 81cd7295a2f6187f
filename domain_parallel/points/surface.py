"""The signed distance to a triangle surface, in NumPy, on libigl's trees."""

from __future__ import annotations

import warnings
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from .orientation import against_their_neighbours
from .tree import Array

CHUNK = 1 << 18  # points that one step of a search may hold

# Lengths, for a surface that is scaled to a size between 1/2 and 1.
ON_SURFACE = 1e-13  # a shorter distance is a rounding error, and has no direction
THINNEST = 1e-9  # a triangle that is no higher is a line
NEAR = 1e-5  # the fast winding number, which is in float32, may put a nearer point on the wrong side
NEAR_SLIVER = 3e-3  # the same beside a sliver, as a share of its length
WIDE = 0.02  # an opening's share of the surface's area, and its distance from a plane, that no longer pass for a flaw


class Nearest(NamedTuple):
    """For each point, what it takes to compute its distance again, with derivatives."""

    distances: Array  # (N,), signed
    corners: Array  # (N, 3): the nearest triangle, with its nearest edge first and its normal towards larger distances
    is_above: Array  # (N,): whether the distance is that to the triangle's plane, and not that to the edge


class Surface:
    """The triangles `faces` (F, 3), whose entries are rows of `vertices` (V, 3), with search trees that are built once.

    A point is inside if the surface covers at least half of all directions from it, that is, by the generalized winding
    number. Unlike the normal of the nearest face, that is right at sharp edges and across cracks. A hole is spanned
    as by a film: a half-model is closed by its plane of symmetry, and a flat sheet has no inside. Between openings in
    several planes, as in a quarter-model or a short pipe, the film sags and the sign is not the solid's, so those
    give a warning. The distance is always that to the triangles.
    """

    def __init__(self, vertices: Array, faces: Array) -> None:
        vertices, faces = _checked(np.asarray(vertices), np.asarray(faces))
        igl = _libigl()
        used, faces = np.unique(faces, return_inverse=True)
        low, high = vertices[used].min(0), vertices[used].max(0)
        self._centre, self._scale = (low + high) / 2, 2.0 ** np.frexp((high - low).max())[1]
        self._vertices, self._faces, self._rows = self._scaled(vertices[used]), faces.reshape(-1, 3), used
        self._extent = np.abs(self._vertices).max(0)
        self._faces = self._faces[_heights(self._vertices[self._faces]) > THINNEST]
        if not len(self._faces):
            raise ValueError("no face of the surface has an area: the corners of each lie on one line.")
        welded, _, numbers = igl.remove_duplicate_vertices(self._vertices, 0.0)
        merged = numbers[self._faces]
        areas = igl.doublearea(self._vertices, self._faces).reshape(-1)
        flipped, _ = against_their_neighbours(np.arange(0, merged.size + 1, 3), merged.ravel(), areas)
        self._faces[flipped] = self._faces[flipped, ::-1]
        self._near = max(NEAR, NEAR_SLIVER * igl.edge_lengths(self._vertices, self._faces).max())
        self._tree, self._winding = igl.AABB(), igl.FastWindingNumberBVH()
        self._tree.init(self._vertices, self._faces)
        self._winding.init(self._vertices, self._faces)
        merged[flipped] = merged[flipped, ::-1]
        if _is_open_in_several_planes(welded, merged, areas.sum() / 2) and self._leaks():
            warnings.warn(
                "this surface is wide open in more than one plane, as a quarter-model or a pipe is, so its signed "
                "distance has the wrong sign in places. Close the surface, or use the absolute value.",
                stacklevel=2,
            )

    def _leaks(self) -> bool:
        """Whether much of the bounding box is neither in nor out. Faces that merely fail to meet have rims too."""
        probes = np.random.default_rng(0).uniform(-1, 1, (256, 3)) * self._extent
        return bool(np.mean(np.abs(self._winding.winding_number(probes) % 1 - 0.5) < 0.35) > WIDE)

    def signed_distance(self, points: Array) -> Array:
        """The distance (N,) of `points` (N, 3), negative inside. A point that is not finite gets NaN.

        A point's result does not depend on the other points, to the bit.
        """
        return self._search(self._scaled(_checked_points(points)))[0] * self._scale

    def nearest(self, points: Array) -> Nearest:
        """The signed distances, and the part of the surface that gives each. Corners are rows of the given vertices."""
        points = self._scaled(_checked_points(points))
        distances, faces = self._search(points)
        corners, is_above = self._faces[faces], np.zeros(len(points), bool)
        for rows in _chunks(np.isfinite(distances)):
            triangles = self._vertices[corners[rows]]
            edge, is_above[rows], heights = _seen_from(points[rows], triangles)
            is_reversed = heights * distances[rows] < 0
            on = distances[rows] == 0
            is_reversed[on], is_above[rows[on]] = self._faces_inward(triangles[on]), True
            order = (edge[:, None] + np.where(is_reversed[:, None], [1, 0, 2], [0, 1, 2])) % 3
            corners[rows] = np.take_along_axis(corners[rows], order, 1)
        return Nearest(distances * self._scale, self._rows[corners], is_above)

    def _scaled(self, points: Array) -> Array:
        return np.ascontiguousarray((points - self._centre) / self._scale)

    def _search(self, points: Array) -> tuple[Array, Array]:
        """The signed distances of scaled points, and their nearest faces."""
        distances, faces = np.full(len(points), np.nan), np.zeros(len(points), np.int64)
        is_boxed = (np.abs(points) <= self._extent + NEAR).all(1)
        for rows in _chunks(np.isfinite(points).all(1)):
            squares, faces[rows], _ = self._tree.squared_distance(self._vertices, self._faces, points[rows])
            distances[rows] = np.where(squares > ON_SURFACE**2, np.sqrt(squares), 0)
        faces[np.isinf(distances)] = 0  # where the square overflows, libigl leaves the face unset
        rows = np.flatnonzero(is_boxed & (distances > 0))
        distances[rows[self._is_inside(points[rows], distances[rows])]] *= -1
        return distances, faces

    def _is_inside(self, points: Array, distances: Array) -> Array:
        if not len(points):
            return np.zeros(0, bool)
        winding = np.abs(self._winding.winding_number(points))
        is_doubtful = (distances < self._near) | (np.abs(winding - 0.5) < 0.1)
        winding[is_doubtful] = self._exact_winding(points[is_doubtful])
        # In a plane of symmetry it is 1/2, which counts as inside. Beside a flat sheet it tends to 1/2, which must not.
        return winding > 0.5 - np.minimum(distances / 10, 1e-3)

    def _exact_winding(self, points: Array) -> Array:
        return np.abs(_libigl().winding_number(self._vertices, self._faces, points)) if len(points) else np.zeros(0)

    def _faces_inward(self, triangles: Array) -> Array:
        centres, step = triangles.mean(1), THINNEST / 100 * _normals(triangles)
        ahead, behind = np.split(self._exact_winding(np.concatenate([centres + step, centres - step])), 2)
        return ahead > behind


def _libigl() -> ModuleType:
    try:
        import igl
    except ImportError:
        igl = None  # type: ignore[assignment]
    if not hasattr(igl, "FastWindingNumberBVH"):
        raise UserError(
            "A signed distance needs libigl 2.6.3 or later, which comes with the extra 'vtk': "
            'pip install "domain-parallel[vtk]"'
        )
    return igl


def _checked(vertices: Array, faces: Array) -> tuple[Array, Array]:
    if vertices.shape[1:] != (3,) or vertices.dtype.kind not in "fiu":
        raise ValueError(f"vertices must be real, of shape (V, 3), but are {vertices.dtype} of shape {vertices.shape}.")
    if not faces.size:
        raise ValueError("the surface has no faces.")
    if faces.shape[1:] != (3,) or faces.dtype.kind not in "iu":
        raise ValueError(
            f"faces must be integers of shape (F, 3), a row for each triangle, but are {faces.dtype} of shape "
            f"{faces.shape}."
        )
    if faces.min() < 0 or faces.max() >= len(vertices):
        raise ValueError(
            f"faces must number the {len(vertices)} vertices from 0, but range from {faces.min()} to {faces.max()}."
        )
    if not np.isfinite(vertices).all():
        raise ValueError("some coordinates of vertices are NaN or infinite.")
    return vertices.astype(np.float64), faces.astype(np.int64)


def _checked_points(points: Array) -> Array:
    points = np.asarray(points)
    if points.shape[1:] != (3,) or points.dtype.kind not in "fiu":
        raise ValueError(f"points must be real, of shape (N, 3), but are {points.dtype} of shape {points.shape}.")
    return points.astype(np.float64, copy=False)


def _chunks(mask: Array) -> list[Array]:
    rows = np.flatnonzero(mask)
    return [rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK)]


def _edges(triangles: Array) -> Array:
    return np.roll(triangles, -1, 1) - triangles


def _crossed(triangles: Array) -> Array:
    return np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])


def _normals(triangles: Array) -> Array:
    normals = _crossed(triangles)
    return normals / np.linalg.norm(normals, axis=1, keepdims=True)


def _heights(triangles: Array) -> Array:
    """Of each triangle, over its longest edge."""
    longest = np.linalg.norm(_edges(triangles), axis=2).max(1)
    return np.linalg.norm(_crossed(triangles), axis=1) / np.maximum(longest, THINNEST)


def _seen_from(points: Array, triangles: Array) -> tuple[Array, Array, Array]:
    """For a triangle to each point: its nearest edge, whether the point lies straight above it, and how high."""
    offsets, edges, normals = points[:, None] - triangles, _edges(triangles), _normals(triangles)
    squares = (edges * edges).sum(2)
    along = ((offsets * edges).sum(2) / squares).clip(0, 1)
    edge = np.linalg.norm(offsets - along[..., None] * edges, axis=2).argmin(1)
    beyond = (offsets * np.cross(edges, normals[:, None])).sum(2) / np.sqrt(squares)
    return edge, beyond.max(1) <= ON_SURFACE, (offsets[:, 0] * normals).sum(1)


def _is_open_in_several_planes(vertices: Array, faces: Array, area: float) -> bool:
    """Whether the rims of the wide openings leave one plane. A crack has a long rim too, but that encloses no area."""
    from scipy.sparse import coo_array  # slow to import
    from scipy.sparse.csgraph import connected_components

    starts, ends = faces.ravel(), np.roll(faces, -1, 1).ravel()
    passes = coo_array((np.ones(len(starts)), (starts, ends)), (len(vertices),) * 2).tocsr()
    starts, ends = (rim := passes > passes.T).nonzero()
    count, opening = connected_components(rim, directed=False)
    spanned = np.zeros((count, 3))
    np.add.at(spanned, opening[starts], np.cross(vertices[starts], vertices[ends]) / 2)
    if not len(wide := vertices[starts[np.linalg.norm(spanned, axis=1)[opening[starts]] > WIDE * area]]):
        return False
    wide = wide - wide.mean(0)
    return bool(np.ptp(wide @ np.linalg.eigh(wide.T @ wide)[1][:, 0]) > WIDE)
