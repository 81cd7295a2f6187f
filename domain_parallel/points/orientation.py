"""Which way round the polygons of a surface go."""

import numpy as np

from .tree import Array

CLOSED = 0.01  # a part whose area vectors cancel to within this share of its area has no opening to speak of
SHEET = 0.9  # one whose area vectors add up to more than this share encloses nothing


def following(offsets: Array) -> Array:
    """For each corner, the place of the next one round its polygon. Polygon `i` begins at `offsets[i]`."""
    places = np.arange(1, offsets[-1] + 1)
    places[offsets[1:] - 1] = offsets[:-1]
    return places


def against_their_neighbours(offsets: Array, corners: Array, areas: Array) -> tuple[Array, Array]:
    """Which polygons are oriented unlike most of the connected part that they belong to, and a number for that part.

    libigl's `bfs_orient` would follow the first face instead, and turn the wall of a cavity inside out.
    """
    from scipy.sparse import coo_array  # slow to import
    from scipy.sparse.csgraph import connected_components

    count, starts, ends = len(areas), corners.astype(np.int64), corners[following(offsets)]
    owners = np.arange(count).repeat(np.diff(offsets))
    keys = np.minimum(starts, ends) * (starts.max() + 1) + np.maximum(starts, ends)
    order = keys.argsort(kind="stable")
    _, first, sharers = np.unique(keys[order], return_index=True, return_counts=True)
    first = first[(sharers == 2) & (starts != ends)[order[first]]]
    one, other = order[first], order[first + 1]
    # Node f is a face as it is, and node f + count its reverse. Two that agree pass their edge in opposite directions.
    links = np.stack([owners[one], owners[other] + count * (starts[one] == starts[other])])
    links = np.hstack([links, (links + count) % (2 * count)])
    sides, side = connected_components(coo_array((np.ones(links.shape[1]), links), (2 * count,) * 2), directed=False)
    rank = np.bincount(side[:count], areas, sides).argsort(kind="stable").argsort()
    return rank[side[count:]] > rank[side[:count]], np.minimum(side[:count], side[count:])


def outward(points: Array, offsets: Array, corners: Array, centers: Array, vectors: Array) -> Array:
    """Turn the polygons' area `vectors` so that they point out of the body. Those of a sheet stay as most are.

    Programs disagree on that: OpenFOAM's patches face the body, STL faces away, and mirroring reverses both.
    """
    areas, merged = np.linalg.norm(vectors, axis=1), np.unique(points, axis=0, return_inverse=True)[1].ravel()
    flipped, parts = against_their_neighbours(offsets, merged[corners], areas)
    vectors = np.where(flipped[:, None], -vectors, vectors)

    def summed(values: Array) -> Array:
        return np.stack([np.bincount(parts, column)[parts] for column in values.reshape(len(parts), -1).T], 1)

    # Open parts may be patches of one body, some of them hollow, so they are judged together.
    parts = np.where(np.linalg.norm(summed(vectors), axis=1) <= CLOSED * summed(areas)[:, 0], parts + 1, 0)
    area = np.maximum(summed(areas), 1e-300)
    volume = summed(((centers - summed(centers * areas[:, None]) / area) * vectors).sum(1))
    is_body = np.linalg.norm(summed(vectors), axis=1, keepdims=True) <= SHEET * area
    return np.where(is_body & (volume < 0), -vectors, vectors)
