"""PhysicsNeMo's kernels on our tensors, and its own tensors beside ours."""

import copy
import importlib.util

import pytest
import torch
import torch.distributed as dist
from harness import CUTS, Input, assert_same, check, cut_up, largest_tensor, mesh_of
from pool import on_ranks
from torch.distributed.tensor import Partial, Replicate

import domain_parallel as dp

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("physicsnemo"), reason="`make test-models` runs these")


def cloud(*shape, dims):
    return Input(shape, dims, dtype=torch.float32)


CLOUDS = {
    "both split": [cloud(90, 3, dims=(0,)), cloud(17, 3, dims=(0,))],
    "plain points": [cloud(90, 3, dims=()), cloud(17, 3, dims=(0,))],
    "plain queries": [cloud(90, 2, dims=(0,)), cloud(17, 2, dims=())],
    "batch": [cloud(3, 90, 3, dims=(1, 0)), cloud(3, 17, 3, dims=(1,))],
}


@pytest.mark.parametrize("cut", ["thin", "grid"])
@pytest.mark.parametrize("clouds", CLOUDS)
@on_ranks
def test_radius_search_finds_the_neighbours_that_one_process_does(clouds, cut):
    """Most queries have more than four, of which their kernel keeps the first that it meets, not the nearest."""
    from physicsnemo.nn.functional import radius_search

    def program(points, queries):
        limits, asked = (4, 200, None), {"return_dists": True, "return_points": True}
        found = [radius_search(points, queries, 1.3, limit, **asked) for limit in limits]
        return found, radius_search(points, queries, 1.3, 4), radius_search(points, queries, 1e-4)

    check(program, CLOUDS[clouds], cut)


@on_ranks
def test_no_rank_holds_the_whole_cloud():
    from physicsnemo.nn.functional import radius_search

    points, queries = torch.rand(4000, 3), torch.rand(40, 3)
    pieces = [dp.shard(tensor, mesh_of(4), 0) for tensor in (points, queries)]
    with largest_tensor() as largest:
        found = radius_search(*pieces, 0.2, 5)
    assert largest[0] <= points.nbytes / 4
    assert_same(found, radius_search(points, queries, 0.2, 5))


@pytest.mark.parametrize("cut", ["thin", "grid"])
@pytest.mark.parametrize("clouds", list(CLOUDS)[:3])
@on_ranks
def test_knn(clouds, cut):
    from physicsnemo.nn.functional import knn

    check(lambda points, queries: knn(points.detach(), queries.detach(), 5), CLOUDS[clouds], cut)


@pytest.mark.parametrize("cut", ["thin", "grid", ({"domain": 4}, [(0, 1, 0, 0)])])
@on_ranks
def test_signed_distance(cut):
    from physicsnemo.nn.functional import signed_distance_field

    corners = torch.tensor([[1.0, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    faces = torch.tensor([[0, 1, 2], [0, 3, 1], [0, 2, 3], [1, 3, 2]])

    def program(points, shift):
        by_name = torch.ops.physicsnemo.signed_distance_field(corners, mesh_indices=faces, input_points=points)
        return signed_distance_field(corners + shift / 9, faces, points), by_name

    check(program, [cloud(9, 5, 3, dims=(0, 1)), cloud(4, 3, dims=())], cut)


@on_ranks
def test_warp_is_refused_a_pointer():
    import warp

    warp.init()
    with pytest.raises(dp.LayoutError, match="not a ShardTensor"):
        warp.from_torch(cut_up(torch.ones(9, 3), (0,), "thin"))


def theirs_like(values, cut, dims=(0, 1)):
    from physicsnemo.domain_parallel import ShardTensor

    ours = cut_up(values.detach(), dims, cut, reverse=True)
    return ShardTensor.from_local(ours.to_local(), ours.device_mesh, ours.placements).detach()


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[1], grad * ctx.saved_tensors[0]


MEETINGS = {
    "ours first": lambda ours, theirs: ours * theirs,
    "theirs first": lambda ours, theirs: theirs / (ours.square() + 1),
    "residual": lambda ours, theirs: (step := theirs.sin()) * ours + step.cos() + step,
    "list": lambda ours, theirs: torch.cat([theirs, ours], 1),
    "product": lambda ours, theirs: torch.einsum("ij,ik->jk", theirs, ours),
    "Function": lambda ours, theirs: Product.apply(theirs, ours) + Product.apply(ours, theirs * 2),
    "into ours": lambda ours, theirs: ours.clone().mul_(theirs),
}


@pytest.mark.parametrize("cut", CUTS)
@on_ranks
def test_their_tensor_meets_ours(cut):
    a, b = torch.randn(2, 11, 6, dtype=torch.float64)
    for name, program in MEETINGS.items():
        whole = a.clone().requires_grad_(), b.clone().requires_grad_()
        pieces = cut_up(a, (0, 1), cut).requires_grad_(), theirs_like(b, cut).requires_grad_()
        with dp.strict():
            found, expected = program(*pieces), program(*whole)
            found.sin().sum().backward()
            expected.sin().sum().backward()
        assert type(found) is dp.ShardTensor and type(pieces[1].grad) is type(pieces[1]), name
        assert pieces[1].grad.to_local().shape == pieces[1].to_local().shape, name
        assert_same(found, expected, name)
        for piece, tensor in zip(pieces, whole):
            assert_same(dp.ShardTensor.from_dtensor(piece.grad), tensor.grad, name)


@on_ranks
def test_their_tensor_as_a_gradient_a_pending_sum_and_a_target():
    from physicsnemo.domain_parallel import ShardTensor

    a, b = torch.randn(2, 11, 6)
    ours, theirs = cut_up(a, (0,), "thin").requires_grad_(), theirs_like(b, "thin")
    ours.sin().backward(theirs)
    assert_same(ours.grad, a.cos() * b)
    shares = ShardTensor.from_local(b * dist.get_rank(), mesh_of(4), [Partial()])
    assert_same(shares + ours, a + 6 * b)
    with pytest.raises(dp.LayoutError, match="x = x \\+ y"):
        theirs += ours
    assert theirs.add_(ours.detach()) is theirs
    assert_same(dp.ShardTensor.from_dtensor(theirs), a + b)
    assert type(theirs * 2) is ShardTensor and theirs.redistribute(placements=[Replicate()]).to_local().shape == a.shape


@on_ranks
def test_their_tensor_settles_automatic_cuts():
    plain, value = torch.nn.LayerNorm((11, 6)), torch.randn(11, 6)
    model = dp.parallelize(copy.deepcopy(plain), mesh_of(4), split="auto")
    assert_same(model(theirs_like(value, "thin")), plain(value))
    assert isinstance(model.weight, dp.ShardTensor)


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.embed = torch.nn.Conv2d(2, 2, 3, padding=1), torch.nn.Linear(1, 2)

    def forward(self, x, t, condition=None):
        return self.mix(x).tanh() + self.embed(t[:, None].log1p())[..., None, None]


def schedulers(mesh):
    from physicsnemo.diffusion.noise_schedulers import DomainParallelNoiseScheduler, EDMNoiseScheduler
    from physicsnemo.distributed import DistributedManager

    DistributedManager._shared_state["_is_initialized"] = True  # `initialize` would start a second process group
    DistributedManager()._rank = dist.get_rank()
    return EDMNoiseScheduler(), DomainParallelNoiseScheduler(EDMNoiseScheduler(), mesh, 2)


@on_ranks
def test_their_diffusion_loss():
    from physicsnemo.diffusion.metrics.losses import MSEDSMLoss

    plain, x, t = Denoiser(), torch.randn(3, 2, 13, 6), torch.rand(3)
    model, (scheduler, split_scheduler) = dp.parallelize(copy.deepcopy(plain), mesh_of(4)), schedulers(mesh_of(4))
    pieces = cut_up(x, (2,), "thin")
    torch.manual_seed(1)
    noisy = split_scheduler.add_noise(pieces, t).full_tensor()  # a ShardTensor's noise is not that of a plain tensor
    scheduler.add_noise = lambda *_: noisy
    (expected := MSEDSMLoss(plain, scheduler)(x, t)).backward()
    torch.manual_seed(1)
    with dp.strict():
        (found := MSEDSMLoss(model, split_scheduler)(pieces, t)).backward()
        assert MSEDSMLoss(model, split_scheduler)(theirs_like(x, "uneven", (2,))).isfinite()
    assert_same(found, expected)
    for ours, reference in zip(model.parameters(), plain.parameters()):
        assert_same(ours.grad, reference.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("solver", ["euler", "heun"])
@on_ranks
def test_their_sampler(solver):
    from physicsnemo.diffusion.samplers import sample

    plain, (scheduler, split_scheduler) = Denoiser(), schedulers(mesh_of(4))
    model = dp.parallelize(copy.deepcopy(plain), mesh_of(4))
    theirs = split_scheduler.init_latents((2, 13, 6), torch.full((3,), 80.0))
    whole = theirs.full_tensor()
    with torch.no_grad(), dp.strict():
        expected = sample(scheduler.get_denoiser(x0_predictor=plain), whole, scheduler, 4, solver)
        for start, using in ((theirs, split_scheduler), (cut_up(whole, (2,), "thin"), scheduler)):
            found = sample(using.get_denoiser(x0_predictor=model), start, using, 4, solver)
            assert found.placements[0].is_shard()
            assert_same(found, expected, rtol=1e-4, atol=1e-4)
