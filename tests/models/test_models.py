"""DiT and FNO: what they compute on plain tensors, and that they compute the same on pieces."""

import copy
import math

import pytest
import torch
from domain_parallel.models import FNO, DiT, UNet
from domain_parallel.models.fno import TruncatedDFT
from harness import Input, assert_same, check, cut_up, largest_allocation, mesh_of
from torch.testing import assert_close

import domain_parallel as dp
from domain_parallel.comm import traffic, transport

GRIDS = [(23,), (13, 10), (7, 6, 5)]


def small(name, dims, **options):
    """With random weights throughout, since adaLN-Zero hides most of a new DiT."""
    if name == "fno":
        return FNO(2, 3, dims, **{"modes": 3, "width": 6, "depth": 2, **options})
    model = DiT(2, 3, dims, **{"patch": 3, "width": 12, "depth": 2, "heads": 2, **options})
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


@pytest.mark.parametrize("padding", [0, 0.5])
@pytest.mark.parametrize("grid", [(10,), (8, 6), (6, 8, 10)], ids=str)
def test_truncated_dft_is_the_low_end_of_a_padded_fft(grid, padding):
    x = torch.randn(2, *grid, 3, dtype=torch.float64)
    axes = list(range(1, len(grid) + 1))
    expected = torch.fft.rfftn(x, s=[int(n * (1 + padding)) for n in grid], dim=axes, norm="forward")[..., :3, :]
    for axis in axes[:-1]:
        expected = expected.index_select(axis, torch.arange(-2, 3) % expected.shape[axis])
    assert_close(TruncatedDFT(x, 3, padding).forward(x), expected.permute(0, -1, *axes[::-1]))


@pytest.mark.parametrize("grid", [(9,), (7, 8), (5, 6, 7)], ids=str)
def test_inverse_dft_sums_the_waves(grid):
    x = torch.randn(2, *grid, 3, dtype=torch.float64)
    dft = TruncatedDFT(x, 3, 0)
    kept = torch.ones(grid, dtype=torch.bool)
    for axis, n in enumerate(grid):
        k = torch.fft.fftfreq(n, 1 / n).round().view(n, *[1] * (len(grid) - axis - 1))
        kept &= (k.abs() < 3) & ((k >= 0) | (axis < len(grid) - 1))
    axes = list(range(1, len(grid) + 1))
    expected = torch.fft.ifftn(torch.fft.fftn(x, dim=axes) * kept[..., None], dim=axes).real
    assert_close(dft.inverse(dft.forward(x)), expected)


def test_fno_converges_as_the_resolution_grows():
    torch.manual_seed(0)
    model = small("fno", 2)

    def at(n):
        x, y = torch.meshgrid(torch.arange(n) / n, torch.arange(2 * n) / (2 * n), indexing="ij")
        return model(torch.stack([torch.sin(2 * math.pi * x) * y, x + y])[None])[..., :: n // 16, :: n // 16]

    reference = at(256)
    coarse, fine = ((at(n) - reference).norm() for n in (16, 64))
    assert fine < coarse / 3 and coarse < 0.05 * reference.norm()


def test_a_new_dit_returns_zeros_and_its_blocks_are_identities():
    model, tokens = DiT(2, 3, 2), torch.randn(2, 5, 64)
    assert_close(model(torch.randn(2, 2, 9, 6)), torch.zeros(2, 3, 9, 6))
    assert_close(model.blocks[0](tokens, model.conditioning(None)), tokens)


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_dit_extends_a_grid_with_zeros_to_whole_patches(grid):
    model, x = small("dit", len(grid)), torch.randn(2, 2, *grid)
    extended = torch.zeros(2, 2, *(math.ceil(n / 3) * 3 for n in grid))
    inside = (..., *map(slice, grid))
    extended[inside] = x
    assert_close(model(x), model(extended)[inside])


def test_dit_positions_differ_between_tokens_and_follow_the_grid():
    positions = DiT(1, 1, 2).positions
    coarse, fine = positions(torch.zeros(1, 4, 6, 64)), positions(torch.zeros(1, 8, 18, 64))
    assert torch.pdist(fine.flatten(0, 2)).min() > 0.5
    assert_close(fine[:, ::2, ::3], coarse, atol=1e-4, rtol=0)


def test_dit_conditions_each_sample_on_its_own_scalars():
    model, x = small("dit", 1, conditions=2), torch.randn(2, 2, 9)
    first, second = (model(x, torch.tensor([[0.5, 1], [value, 1]])) for value in (0.1, 0.9))
    assert_close(first[0], second[0])
    assert not torch.allclose(first[1], second[1], atol=1e-3)
    with pytest.raises(ValueError, match="conditions=2, but got 0"):
        model(x)


@pytest.mark.parametrize("name", ["fno", "dit"])
def test_a_wrong_input_shape_is_named(name):
    with pytest.raises(ValueError, match=r"2 channel\(s\) and 2 grid axes, but got the shape \(1, 2, 9\)"):
        small(name, 2)(torch.zeros(1, 2, 9))


def _same_on_pieces(name, grid, cut):
    check(small(name, len(grid)), [Input((3, 2, *grid), tuple(range(2, 2 + len(grid)))[:2])], cut)


@pytest.mark.parametrize("name", ["fno", "dit"])
@pytest.mark.parametrize(
    ("grid", "cut"), [(GRIDS[0], "thin"), (GRIDS[1], "uneven"), (GRIDS[1], "grid"), (GRIDS[2], "grid")], ids=str
)
def test_values_and_gradients_are_the_same_on_pieces(ranks, name, grid, cut):
    ranks.run(_same_on_pieces, name, grid, cut)


def _conditioned_on_pieces():
    cut = ({"domain": 2, "data": 2}, [(0.7, 0.3), (0.4, 0.6)])
    check(small("dit", 2, conditions=2), [Input((3, 2, 10, 7), (0, 2)), Input((3, 2), (0,))], cut)


def test_dit_takes_conditions_that_are_cut_with_the_batch(ranks):
    ranks.run(_conditioned_on_pieces)


def _bytes_sent(grid, cut):
    x = cut_up(torch.randn(2, 2, *grid), range(2, 2 + len(grid)), cut)
    model = dp.parallelize(small("fno", len(grid)), x.device_mesh)
    with dp.strict(), traffic() as sent:
        model(x).square().mean().backward()
    return sent.bytes


@pytest.mark.parametrize(("grid", "cut"), [((24,), "uneven"), ((24, 20), "uneven"), ((24, 20), "grid")], ids=str)
def test_fno_traffic_does_not_grow_with_resolution(ranks, grid, cut):
    coarse, fine = (ranks.run(_bytes_sent, tuple(scale * n for n in grid), cut) for scale in (1, 5))
    assert coarse == fine and min(coarse) > 0


def _largest_share(name, grid):
    model, x = small(name, len(grid)), torch.randn(2, 2, *grid)
    with largest_allocation() as whole:
        model(x).square().mean().backward()
    mesh = mesh_of(4)
    model, x = dp.parallelize(model, mesh), dp.shard(x, mesh, dim=2)
    with largest_allocation() as piece:
        model(x).square().mean().backward()
    return piece[0] / whole[0]


@pytest.mark.parametrize(("name", "grid"), [("fno", (4800,)), ("fno", (96, 80)), ("dit", (96, 80))], ids=str)
def test_no_rank_allocates_much_more_than_its_share(ranks, name, grid):
    shares = ranks.run(_largest_share, name, grid)
    assert max(shares) < (0.6 if name == "dit" else 0.3)  # attention's kernel has a workspace of fixed size


def _unet_on_pieces(grid, cut):
    check(UNet(2, 3, len(grid), width=4, depth=2), [Input((2, 2, *grid), (2, len(grid) + 1)[: len(grid)])], cut)


@pytest.mark.parametrize("cut", ["thin", "grid"])
@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_unet_on_pieces(ranks, grid, cut):
    ranks.run(_unet_on_pieces, grid, cut)


@pytest.mark.parametrize("name", ["fno", "dit", "unet"])
def test_a_periodic_axis_has_no_seam(name):
    """Once the weights that tell a point's place are zero, a shift along that axis, and no other, commutes."""
    torch.manual_seed(0)
    periodic, x = (False, True), torch.randn(1, 2, 12, 12)
    model = UNet(2, 3, 2, width=8, depth=1, periodic=periodic) if name == "unet" else small(name, 2, periodic=periodic)
    if name == "dit":
        waves = model.positions.frequencies[1] / (2 * math.pi)
        assert_close(waves, waves.round())
        model.positions.frequencies[1] = 0
    if name == "fno":
        model.lift.weight.data[:, -1] = 0
    assert_close(model(x.roll(6, 3)), model(x).roll(6, 3), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(model(x.roll(6, 2)), model(x).roll(6, 2), atol=1e-3)


class Rounds(transport.CommHook):
    """Lists the kinds of the rounds that carry at least `least` bytes."""

    def __init__(self, least):
        self.least, self.kinds = least, []

    def start(self, round):
        if any(sum(tensor.nbytes for _, tensor in side) >= self.least for side in (round.sends, round.receives)):
            self.kinds.append(round.kind)
        return self.inner.start(round)


def _cut_by_mode(domain, data, grid, options, one_batch=True):
    """Compare an FNO whose weights are cut by mode with one process. Give the rounds as large as a spectrum."""
    mesh, model = mesh_of(domain, data), small("fno", len(grid), **options).double()
    parallel = dp.parallelize(copy.deepcopy(model), mesh if one_batch else mesh["domain"], split=model.parameter_splits)
    if not one_batch:
        dp.parallelize(parallel, mesh, shard_parameters=True)
    x, weight = torch.randn(2, 2, *grid, dtype=torch.float64), parallel.blocks[0].spectral.weight
    dims = (2, 3) if isinstance(domain, tuple) else 2
    pieces = dp.shard(x, mesh, dims) if one_batch else dp.shard(x.chunk(2)[mesh.get_coordinate()[0]], mesh["domain"], 2)
    (expected := model(x)).square().mean().backward()
    with dp.strict(), transport.using(rounds := Rounds(weight.nbytes // weight.shape[1] // 2)):
        (found := parallel(pieces)).square().mean().backward()
    assert found.to_local().shape[2:] == pieces.to_local().shape[2:]
    assert_same(found, expected if one_batch else expected.chunk(2)[mesh.get_coordinate()[0]])
    for got, (name, wanted) in zip(parallel.parameters(), model.named_parameters(), strict=True):
        assert_same(got.grad, wanted.grad, name)
    assert weight.grad.to_local().shape == weight.to_local().shape
    assert len(weight.to_local()) <= math.ceil(len(weight) / (mesh.size() // data))
    return rounds.kinds


@pytest.mark.parametrize(
    ("domain", "data", "grid", "one_batch"),
    [(4, 1, GRIDS[0], True), ((2, 2), 1, GRIDS[2], True), (2, 2, GRIDS[1], True), (2, 2, GRIDS[1], False)],
    ids=str,
)
def test_weights_cut_by_mode_give_the_same_values_and_gradients(ranks, domain, data, grid, one_batch):
    ranks.run(_cut_by_mode, domain, data, grid, {}, one_batch)


def test_on_many_ranks_the_spectrum_is_reduce_scattered_and_gathered_once_each_way(nine_ranks):
    options = {"modes": 13, "width": 8, "depth": 1}  # 325 modes, which nine ranks do not divide
    for kinds in nine_ranks.run(_cut_by_mode, (3, 3), 1, (29, 31), options):
        assert kinds == ["reduce_scatter", "reduce_scatter", "all_gather", "all_gather"] * 2
