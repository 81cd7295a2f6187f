"""Windows of random sizes on random cuts: the paths that run torch's kernels on pieces, and the rows that they mend."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import Input, check
from pool import on_ranks

from domain_parallel.dispatch import segments, torch_dispatch


def convolution(pick, transposed=False):
    kernel, stride, dilation = ([pick(1, high), pick(1, high)] for high in (4, 3, 2))
    padding = [pick(0, size // 2 + (not transposed)) for size in kernel]
    function = F.conv_transpose2d if transposed else F.conv2d
    return lambda x, w, b: function(x, w, b, stride, padding, dilation=dilation), Input((2, 2, *kernel)), Input((2,))


def max_pool(pick):
    kernel, stride, dilation = ([pick(1, high), pick(1, high)] for high in (4, 3, 2))
    padding, ceil = [pick(0, size // 2) for size in kernel], bool(pick(0, 1))
    return (lambda x: F.max_pool2d(x, kernel, stride, padding, dilation, ceil, return_indices=True),)


def average_pool(pick):
    kernel, stride, counted = pick(1, 4), pick(1, 2), bool(pick(0, 1))
    return (lambda x: F.avg_pool2d(x, kernel, stride, (kernel - 1) // 2, count_include_pad=counted),)


def resize(pick):
    mode, factors = ["nearest", "nearest-exact", "bilinear", "bicubic"][pick(0, 3)], [0.5, 1, 1.5, 2, 3]
    factor = factors[pick(0, 4)], factors[pick(0, 4)]
    options = {name: bool(pick(0, 1)) for name in ("antialias", "align_corners") if mode.startswith("bi")}
    return (lambda x: F.interpolate(x, scale_factor=factor, mode=mode, **options),)


def stencil(pick):
    a, b, c = (pick(0, 4) for _ in range(3))

    def program(x):
        first, second, third = (x[:, :, at : x.shape[2] - 4 + at] for at in (a, b, c))
        y = x.clone()
        y[:, :, 2:-2] += torch.where(first > second, third, first * second)
        y[:, :, 1:] = y[:, :, :-1].clone()
        return y, torch.addcmul(first, second, third[..., :1]), x.roll(a - b, 2) - x

    return (program,)


def causal_attention(pick):
    heads = pick(1, 2)

    def program(x):
        q = x[:, :heads]
        return F.scaled_dot_product_attention(q, q.sin(), q.cos(), is_causal=True)

    return (program,)


KINDS = {kind.__name__: kind for kind in (convolution, max_pool, average_pool, resize, stencil, causal_attention)}
KINDS["transposed convolution"] = lambda pick: convolution(pick, transposed=True)
SHARES = {1: [(0.25,) * 4, (0.5, 0, 0.25, 0.25), (0.2, 0.35, 0.15, 0.3)], 2: [(0.5, 0.5), (0.25, 0.75), (0.6, 0.4)]}
DRAWS = 6


@pytest.mark.parametrize("kind", KINDS)
@on_ranks
def test_random_windows(kind):
    chance = random.Random(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segments, "FEWEST_ELEMENTS", 0)
        torch_dispatch.forget_plans()
        for _ in range(DRAWS):
            axes = chance.randint(1, 2)
            cut = {"domain": 4 if axes == 1 else (2, 2)}, chance.choices(SHARES[axes], k=axes)
            program, *others = KINDS[kind](chance.randint)
            shape = chance.randint(1, 2), 2, chance.choice([17, 32, 48]), chance.choice([11, 16])
            check(program, [Input(shape, (2, 3)[:axes]), *others], cut)
    torch_dispatch.forget_plans()


@on_ranks
def test_a_volume_whose_pieces_torch_would_take_for_small():
    volume = Input((1, 8, 24, 16, 32), (2,), dtype=torch.float32)
    check(torch.nn.Conv3d(8, 4, 3, padding=1), [volume], "uneven", relative=1e-4)


@on_ranks
def test_antialiasing_on_a_piece_of_one_column():
    def resized(x):
        return F.interpolate(x, (8, 20), mode="bilinear", antialias=True)

    check(resized, [Input((2, 3, 10, 20), (3,))], ({"domain": 4}, [(0.55, 0.05, 0, 0.4)]))
