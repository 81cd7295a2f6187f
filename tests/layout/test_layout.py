"""The layout algebra against brute force on arrays of global indices."""

import math

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from domain_parallel.layout.cut import Layout, Split, bounds_of, chunk_sizes, coordinates
from domain_parallel.layout.hints import MOST_CUTS, NO_HINTS, Hints
from domain_parallel.layout.propagation import Propagator
from domain_parallel.layout.recut import to_intervals, vacate
from domain_parallel.layout.transfer import box_shape, elements_moved, plan_transfer
from domain_parallel.layout.views import Lattice, Reshape, reshaped
from domain_parallel.layout.windows import Window

MESHES = st.lists(st.integers(1, 3), min_size=1, max_size=3).map(tuple)
SHAPES = st.lists(st.integers(1, 6), min_size=1, max_size=4).map(tuple)


@st.composite
def refactored(draw, shape):
    """Another shape of the same size."""
    rest, sizes = math.prod(shape), []
    for _ in range(draw(st.integers(0, 3))):
        sizes.append(draw(st.sampled_from([n for n in range(1, rest + 1) if rest % n == 0])))
        rest //= sizes[-1]
    return (*sizes, rest)


@st.composite
def layouts(draw, mesh=None, shape=None):
    """Interval cuts of some shape of the same size, seen as `shape`: many are periodic."""
    mesh, shape = mesh or draw(MESHES), shape or draw(SHAPES)
    first = draw(st.just(shape) | refactored(shape))
    layout = Layout(mesh, first)
    for axis, parts in enumerate(mesh):
        dim = draw(st.sampled_from([*range(len(first)), None, "replicate"]))
        if dim != "replicate":
            extent = 1 if dim is None else first[dim]
            inner = sorted(draw(st.lists(st.integers(0, extent), min_size=parts - 1, max_size=parts - 1)))
            layout = layout.refined_by([Split((axis,), dim, (0, *inner, extent))])
    return reshaped(layout, shape)


def piece(layout, coordinate, array=None):
    """A rank's elements, straight from the definition of a split."""
    array = np.arange(layout.numel).reshape(layout.shape) if array is None else array
    keep = [np.ones(extent, bool) for extent in layout.shape]
    for axes, dim, bounds in layout.splits:
        part = np.ravel_multi_index([coordinate[a] for a in axes], [layout.mesh[a] for a in axes])
        if dim is None and bounds[part] == bounds[part + 1]:
            return np.zeros((0,) * max(array.ndim, 1), int)
        if dim is not None:
            index = np.arange(layout.shape[dim]) % bounds[-1]
            keep[dim] &= (bounds[part] <= index) & (index < bounds[part + 1])
    return array[np.ix_(*keep)] if keep else array


def subscript(box):
    return np.ix_(*([index for run in runs for index in run] for runs in box))


def assert_covers(layout):
    """Each element lies on one rank of every replica."""
    held = np.concatenate([piece(layout, c).ravel() for c in coordinates(layout.mesh)])
    replicas = math.prod(size for axis, size in enumerate(layout.mesh) if axis not in layout.split_axes)
    assert np.array_equal(np.bincount(held, minlength=layout.numel), [replicas] * layout.numel)


@given(layouts())
def test_shapes_and_runs_follow_the_definition(layout):
    assert_covers(layout)
    array = np.arange(layout.numel).reshape(layout.shape)
    for c in coordinates(layout.mesh):
        expected, box = piece(layout, c), layout.box(c)
        assert layout.local_shape(c) == expected.shape
        assert expected.size == 0 if box is None else np.array_equal(array[subscript(box)], expected)


@given(st.data())
def test_a_transfer_delivers_exactly_what_is_wanted(data):
    source = data.draw(layouts())
    target = data.draw(layouts(source.mesh, source.shape))
    plans = {c: plan_transfer(source, target.box, c) for c in coordinates(source.mesh)}
    received = 0
    for me, plan in plans.items():
        result = np.full(target.local_shape(me), -1)
        if plan.own:
            result[subscript(plan.own.wanted)] = piece(source, me)[subscript(plan.own.held)]
        for message in plan.receives:
            (sent,) = [send for send in plans[message.peer].sends if send.peer == me]
            assert (result[subscript(message.wanted)] == -1).all()
            result[subscript(message.wanted)] = piece(source, message.peer)[subscript(sent.held)]
            received += math.prod(box_shape(message.wanted))
        assert np.array_equal(result, piece(target, me))
    assert sum(len(plan.sends) for plan in plans.values()) == sum(len(plan.receives) for plan in plans.values())
    assert received == elements_moved(source, target)


@given(st.data())
def test_a_reshape_is_a_local_reshape_on_both_sides_of_its_move(data):
    layout = data.draw(layouts())
    before, after, result = Reshape(data.draw(refactored(layout.shape))).push(layout)
    assert_covers(result)
    for c in coordinates(layout.mesh):
        assert np.array_equal(piece(layout, c).ravel(), piece(before, c).ravel())
        assert np.array_equal(piece(after, c).ravel(), piece(result, c).ravel())


@given(layouts(), st.integers(0, 3), st.integers(1, 4))
def test_merging_dims_is_free_and_inverts(layout, start, count):
    shape = layout.shape
    merged = (*shape[:start], math.prod(shape[start : start + count]), *shape[start + count :])
    there = Reshape(merged).push(layout)
    back = Reshape(shape).push(there.result)
    assert there.before == there.after and back.before == back.after
    assert all(
        np.array_equal(piece(back.result, c).ravel(), piece(layout, c).ravel()) for c in coordinates(layout.mesh)
    )


@given(st.data())
def test_slices_and_selects_are_local_views(data):
    layout = data.draw(layouts())
    ndim = len(layout.shape)
    dim = data.draw(st.integers(0, ndim - 1))
    start, step = data.draw(st.integers(0, layout.shape[dim] - 1)), data.draw(st.integers(1, 3))
    rows = range(start, data.draw(st.integers(start + 1, layout.shape[dim])), step)
    selects = data.draw(st.booleans())
    expected = np.arange(layout.numel).reshape(layout.shape).take(start if selects else rows, dim)
    starts, steps = [tuple(value if d == dim else rest for d in range(ndim)) for value, rest in ((start, 0), (step, 1))]
    lattice = Lattice(expected.shape, tuple(d for d in range(ndim) if d != dim or not selects), starts, steps)
    before, after, result = lattice.push(layout)
    assert_covers(result)
    if selects or [split.period for split in layout.splits_on(dim)] in ([], [layout.shape[dim]]):
        assert before == after
    for c in filter(result.holds, coordinates(layout.mesh)):
        first = lattice.local_starts(after, c)[dim]
        local = first if selects else range(first, first + step * result.local_shape(c)[dim], step)
        assert np.array_equal(piece(after, c).take(local, dim), piece(result, c, expected))


@given(layouts())
def test_intervals_keep_every_share(layout):
    intervals = to_intervals(layout, range(len(layout.shape)))
    assert_covers(intervals)
    for c in coordinates(layout.mesh):
        assert piece(intervals, c).size == piece(layout, c).size
        assert all(len(runs) == 1 for runs in intervals.box(c) or ())


@given(layouts())
def test_a_vacated_dim_is_whole(layout):
    vacated = vacate(layout, [0])
    assert_covers(vacated)
    assert all(box[0] == (range(layout.shape[0]),) for c in coordinates(layout.mesh) if (box := vacated.box(c)))


@given(st.data())
def test_an_arranged_product_is_the_product(data):
    mesh, (i, k, j) = data.draw(MESHES), data.draw(st.tuples(*[st.integers(1, 8)] * 3))
    operands = [data.draw(layouts(mesh, (i, k))), data.draw(layouts(mesh, (k, j)))]
    plan = Propagator(operands, [(0, 1), (1, 2)], [(i, j)], [(0, 2)], "sum").solve(NO_HINTS, data.draw(st.booleans()))
    a, b = (np.random.default_rng(0).integers(1, 99, layout.shape) for layout in operands)
    (out,) = plan.outputs
    for me in filter(out.holds, coordinates(mesh)):
        group = [c for c in coordinates(mesh) if all(c[x] == me[x] for x in range(len(mesh)) if x not in out.partial)]
        terms = [piece(plan.inputs[0], c, a) @ piece(plan.inputs[1], c, b) for c in group if plan.space.holds(c)]
        assert np.array_equal(sum(terms), piece(out, me, a @ b))


@given(st.integers(1, 7), st.integers(1, 4), st.integers(0, 5), st.integers(0, 12), st.integers(1, 6))
def test_windows_know_which_rows_touch(reach, stride, padding, start, length):
    window, rows = Window(reach, stride, padding, False), range(start, start + length)
    touching = [o for o in range(-20, 30) if any(0 <= i - (o * stride - padding) < reach for i in rows)]
    assert list(window.outputs_for(rows)) == touching
    assume(touching)
    outputs = range(touching[0], touching[-1] + 1)
    local_padding, frame = window.local(rows, outputs)
    assert local_padding >= 0 and frame.start <= outputs.start and frame.stop >= outputs.stop
    assert rows.start - local_padding == frame.start * stride - padding


def test_chunks_are_those_of_torch():
    assert [chunk_sizes(n, 4) for n in (10, 5, 2)] == [[3, 3, 3, 1], [2, 2, 1, 0], [1, 1, 0, 0]]


def test_hints_stay_bounded_and_snap_to_the_nearest_cut():
    def of(*sizes):
        return Hints.of(Layout((2,), (sum(sizes),), (Split((0,), 0, bounds_of(sizes)),)))

    assert len(Hints.merged(of(1, extent) for extent in range(2, 2000)).cuts) <= MOST_CUTS
    hints = Hints.merged([of(1, 1998), of(1000, 999)])
    assert hints is Hints.merged([of(1000, 999), of(1, 1998)])
    assert hints.snap(Split((0,), 0, (0, 4, 1999))).bounds == (0, 1, 1999)
    assert hints.snap(Split((0,), 0, (0, 900, 1999))).bounds == (0, 1000, 1999)
    assert hints.snap(Split((0,), 0, (0, 4, 10))).bounds == (0, 4, 10)
