"""The models for point clouds: what they compute, and that they compute the same on pieces."""

import pytest
import torch
from domain_parallel.models import GNO, Transolver
from harness import Input, check, cut_up, largest_allocation, mesh_of
from pool import on_ranks
from torch.testing import assert_close

import domain_parallel as dp
from domain_parallel.comm import traffic

MODELS = {
    "transolver": lambda: Transolver(3, 2, 2, width=8, depth=2, heads=2, slices=5),
    "gno": lambda: GNO(3, 2, 2, width=8, depth=2, neighbors=5),
    "gno with a radius": lambda: GNO(3, 2, 2, width=8, depth=2, radius=0.6),
}


@pytest.mark.parametrize("cut", ["thin", "uneven", "grid"])
@pytest.mark.parametrize("name", MODELS)
@on_ranks
def test_values_and_gradients_are_the_same_on_pieces(name, cut):
    check(MODELS[name](), [Input((3, 41, 3), (1, 0)), Input((3, 41, 2), (1, 0))], cut)


@pytest.mark.parametrize("name", MODELS)
def test_neither_the_order_of_the_points_nor_the_rest_of_the_batch_matters(name):
    model, x, positions, order = MODELS[name](), torch.randn(2, 30, 3), torch.rand(2, 30, 2), torch.randperm(30)
    assert_close(model(x[1, order], positions[1, order]), model(x, positions)[1, order])
    with pytest.raises(ValueError, match=r"positions \(batch, points, 2\).* \(2, 30, 3\) and \(2, 29, 2\)"):
        model(x, positions[:, 1:])


@on_ranks
def test_transolver_sends_little_and_no_more_for_more_points():
    def sent(points, depth):
        model = dp.parallelize(Transolver(3, 2, 2, width=8, depth=depth, heads=2, slices=5), mesh_of(4))
        x, positions = (cut_up(torch.rand(1, points, width), [1], "uneven") for width in (3, 2))
        with dp.strict(), traffic() as forward:
            loss = model(x, positions).square().mean()
        with dp.strict(), traffic() as backward:
            loss.backward()
        return forward.messages, backward.messages, forward.bytes + backward.bytes

    one, two = sent(50, 1), sent(50, 2)
    assert (more := sent(500, 2)) == two, (more, two)
    assert two[:2] == (2 * one[0], one[1] + one[0]), (one, two)


@pytest.mark.parametrize("name", ["transolver", "gno"])
@on_ranks
def test_no_rank_allocates_much_more_than_its_share(name):
    model, x, positions = MODELS[name](), torch.randn(1, 8000, 3), torch.rand(1, 8000, 2).sort(1).values
    with largest_allocation() as whole:
        model(x, positions).square().mean().backward()
    model, x, positions = dp.parallelize(model, mesh_of(4)), *(dp.shard(t, mesh_of(4), dim=1) for t in (x, positions))
    with largest_allocation() as piece:
        model(x, positions).square().mean().backward()
    assert piece[0] < 0.3 * whole[0]
