"""Neighbours and partitions, against all pairs in one process."""

import pytest
import torch
from harness import assert_same, assert_same_inside, cut_up, mesh_of, mesh_on, whole
from pool import on_ranks

import domain_parallel as dp
from domain_parallel.comm import traffic
from domain_parallel.points import search

CLOUDS = {
    "scattered": lambda *shape: torch.randn(*shape, 3, dtype=torch.float64),
    "ties and duplicates": lambda *shape: torch.randint(4, (*shape, 2)).double(),
    "one place": lambda *shape: torch.ones(*shape, 1, dtype=torch.float64),
}
# The cut, the batch, and the dims that are cut in the points and in the queries.
LAYOUTS = [
    ("thin", (), (), ()),
    ("thin", (), (0,), (0,)),
    ("uneven", (), (0,), ()),
    ("thin", (), (), (0,)),
    ("grid", (), (1, 0), (0,)),
    ("thin", (2,), (1,), (1,)),
    ("grid", (3,), (0, 1), (0, 1)),
    ("grid", (2,), (1,), (0,)),
]


def by_all_pairs(points, queries, k, radius):
    """What knn and both forms of radius_search must give."""
    distances = torch.linalg.vector_norm(queries[..., None, :] - points[..., None, :, :], dim=-1)
    near, order = (t[..., :k] for t in distances.sort(dim=-1, stable=True))
    pairs, inside = (distances <= radius).nonzero().T, near <= radius
    chosen = points[..., None, :, :].take_along_dim(order[..., None], -2)
    limited = order.where(inside, -1), chosen * inside[..., None], near * inside
    return [order, near, pairs, points[(*pairs[:-2], pairs[-1])], distances[tuple(pairs)], *limited]


def by_search(points, queries, k, radius):
    found = [*dp.knn(points, queries, k), *dp.radius_search(points, queries, radius, None, True, True)]
    return [*found, *dp.radius_search(points, queries, radius, k, return_dists=True, return_points=True, fill=-1)]


def with_gradients(results, *leaves):
    return [*results, *torch.autograd.grad(sum(r.sin().sum() for r in results if r.requires_grad), leaves)]


@pytest.mark.parametrize("name", CLOUDS)
@on_ranks
def test_neighbours(name):
    for cut, batch, *dims in LAYOUTS if name == "ties and duplicates" else LAYOUTS[1::5]:
        clouds = [CLOUDS[name](*batch, count).requires_grad_() for count in (40, 17)]
        pieces = [cut_up(t, d, cut, at).requires_grad_() if d else t for at, (t, d) in enumerate(zip(clouds, dims))]
        expected = by_all_pairs(*clouds, 18, 1.0)  # more neighbours than most ranks have points
        with dp.strict():
            found = by_search(*pieces, 18, 1.0)
            if name == "scattered":
                expected, found = with_gradients(expected, *clouds), with_gradients(found, *pieces)
        for at, (got, reference) in enumerate(zip(found, expected, strict=True)):
            assert_same(got, reference, f"result {at} for dims {dims} on cut {cut}")


@on_ranks
def test_neighbours_in_many_rounds_and_in_odd_places():
    points = torch.rand(90, 2).double()
    expected, budget = by_all_pairs(points, points, 3, 0.2), search.BUDGET
    try:
        search.BUDGET = 1000
        for got, reference in zip(by_search(*[cut_up(points, (0,), "thin")] * 2, 3, 0.2), expected):
            assert_same(got, reference)
    finally:
        search.BUDGET = budget
    assert_same_inside(dp.knn(*[dp.shard(points, mesh_on(3, 0, 1), 0)] * 2, 3)[0], expected[0])
    pieces = cut_up(points, (0,), "thin")
    assert dp.radius_search(pieces, pieces + 5, 1).shape == dp.radius_search(pieces[:0], pieces, 1).shape == (2, 0)
    assert dp.knn(pieces, pieces[:0], 2)[0].shape == (0, 2)
    assert_same(dp.radius_search(pieces, pieces, 0), torch.arange(90).expand(2, -1))
    assert_same(dp.radius_search(pieces, pieces, 9, 92, fill=-1)[:, 90:], torch.full((90, 2), -1))


class Smoothing(torch.nn.Module):
    def forward(self, points):
        part = dp.partition(points)
        near = part.apply(points)
        pairs = part.edges(dp.radius_search(points, points, 0.3), by=0)
        total = torch.zeros(points.shape, dtype=points.dtype).index_add_(0, pairs[0], near[pairs[1]])
        return part.restore(total + near[dp.knn(near, torch.ones(1, 2), 3)[0]].mean(1))


@on_ranks
def test_searching_inside_a_model():
    points, model = torch.rand(30, 2).double(), dp.parallelize(Smoothing(), mesh_of(4))
    with dp.strict():
        for given in (cut_up(points, (0,), "thin"), points):
            assert_same(model(given), Smoothing()(points))


@on_ranks
def test_a_search_skips_the_ranks_that_are_out_of_reach():
    points = dp.shard(torch.rand(4000, 3) + 9 * (torch.arange(4000) // 1000)[:, None], mesh_of(4), 0)
    for find in (lambda: dp.knn(points, points, 8), lambda: dp.radius_search(points, points, 0.1)):
        with traffic() as meter:
            find()
        assert meter.bytes < 3 * (search.BOXES * 9 * 8 + 100)  # boxes and counts, and no point


@on_ranks
def test_bad_input_raises_on_every_rank():
    points = cut_up(torch.rand(20, 2), (0,), "thin")
    spoilt, part = points.index_fill(0, torch.tensor([19]), torch.nan), dp.partition(points)
    mistakes = {
        "from 1 to the number of points, 20": lambda: dp.knn(points, points, 21),
        "of queries are NaN": lambda: dp.knn(points, spoilt, 2),
        "differ only in their number": lambda: dp.knn(points, torch.rand(5, 3), 2),
        r"shape \(points, coordinates\)": lambda: dp.knn(points[:, 0], points, 2),
        "not negative": lambda: dp.radius_search(points, points, float("nan")),
        "max_points": lambda: dp.radius_search(points, points, 1, 0),
        "of points are NaN": lambda: dp.partition(spoilt),
        "a batch of 2": lambda: dp.partition(points.expand(2, -1, -1)),
        "weights must be finite": lambda: dp.partition(points, weights=spoilt[:, 0]),
        "weights must have shape": lambda: dp.partition(points, weights=points),
        "does not count the 20 points": lambda: part.apply(points.T),
        r"shape \(2, E\)": lambda: part.edges(torch.zeros(30, 2).long()),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(ValueError, match=words):
            mistake()


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_the_curve_steps_from_cell_to_cell(dims):
    cells = torch.cartesian_prod(*[torch.arange(8.0)] * dims).view(-1, dims)
    cells = torch.nn.functional.pad(cells[torch.randperm(len(cells))], (0, 1))  # and an axis without extent
    assert (dp.partition(cells).apply(cells).diff(dim=0).abs().sum(1) == 1).all()


@pytest.mark.parametrize("name", ["ties and duplicates", "one place"])
@on_ranks
def test_a_partition_is_the_same_for_every_cut(name):
    points, features, edges = CLOUDS[name](50), torch.randn(2, 50).double(), torch.randint(50, (2, 70))
    dp.shard(features, mesh_of(4), 0)  # these cuts of two rows must not pass to the edges
    dp.shard(features, mesh_of((2, 2)), (1, 0))
    alone = dp.partition(points)
    sorted_edges, numbers = alone.edges(edges, torch.arange(70))
    assert_same(alone.order[sorted_edges], edges[:, numbers])
    for cut, mesh in (("thin", None), ("grid", None), (None, mesh_of(4))):
        given = [cut_up(t, (d,), cut) if cut else t.clone() for t, d in ((points, 0), (features, 1), (edges, 1))]
        with dp.strict():
            part = dp.partition(given[0], mesh)
            ordered = part.apply(given[1].requires_grad_(), dim=1)
            restored = part.restore(ordered, dim=1)
            restored.square().sum().backward()
            new_edges, new_numbers = part.edges(given[2], torch.arange(70))
        assert (
            part.sizes == (13, 13, 12, 12) and ordered.to_local().shape[1] == part.sizes[torch.distributed.get_rank()]
        )
        assert cut != "thin" or restored.sharding_shapes() == given[1].sharding_shapes()
        for got, expected in [
            (part.order, alone.order),
            (ordered, features[:, alone.order]),
            (restored, features),
            (given[1].grad, 2 * features),
            (part.renumber(given[2]), alone.inverse[edges]),
            (new_edges, sorted_edges),
            (new_numbers, numbers),
        ]:
            assert_same(got, expected)
        first, targets = sum(part.order.offsets()), new_edges.to_local()[1]
        assert ((targets >= first) & (targets < first + len(part.order.to_local()))).all()


@on_ranks
def test_a_partition_by_weight():
    points = torch.rand(1, 400, 2)
    weights = 1 + 20 * (points[0, :, 0] < 0.3).float()
    part = dp.partition(cut_up(points, (1,), "thin"), weights=cut_up(weights, (0,), "uneven"))
    assert abs(part.apply(weights, 0).to_local().sum() - weights.sum() / 4) <= weights.max()
    assert part.apply(points).to_local().shape == (1, part.sizes[torch.distributed.get_rank()], 2)
    few = dp.partition(points[0, :2], mesh_of(4))
    assert few.sizes == (1, 1, 0, 0) and sorted(whole(few.order).tolist()) == [0, 1]


@on_ranks
def test_a_partitioned_graph_sends_few_rows():
    points, features = (dp.shard(torch.rand(20000, width), mesh_of(4), 0) for width in (2, 8))
    pairs = dp.radius_search(points, points, 0.01)
    part = dp.partition(points)
    shares = []
    for x, edges in ((features, pairs), (part.apply(features), part.edges(pairs))):
        for _ in range(2):
            with traffic() as meter:
                torch.zeros_like(x).index_add_(0, edges[1], x[edges[0]])
        shares.append(meter.bytes / x.to_local().nbytes)
    assert shares[0] > 1 and shares[1] < 0.05
