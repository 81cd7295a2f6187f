"""`torch.func`, forward mode and batched gradients, with respect to plain weights and to split fields."""

import itertools

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from harness import Input, assert_same, check, cut_up, mesh_of
from pool import on_ranks
from torch import func
from torch.autograd import functional
from torch.distributed.tensor import Shard

import domain_parallel as dp


def field(x, w):
    return (x * w).sin().cumsum(0) @ w.outer(w)


def summary(x, w):
    return field(x, w.cos()).square().mean(0)


def loss(x, w):
    return summary(x, w).sum()


def through_pieces(x, w):
    """A user's own local kernel, a move and a gather."""
    y = x * w
    if isinstance(y, dp.ShardTensor):
        y = dp.ShardTensor.from_local(y.to_local().sin(), y.device_mesh, y.placements)
        y = y.redistribute(placements=[Shard(0)] * y.device_mesh.ndim)
        return y * y.sum(0).full_tensor()
    return y.sin() * y.sin().sum(0)


def dual(function, x, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(x, forward_ad.make_dual(w, w.cos()))).tangent


def pulled_back(x, w):
    y, back = func.vjp(lambda x: (x @ w.outer(w)).tanh() @ w[:, None], x)
    return back(torch.ones_like(y))[0]


def batched_gradients(x, w):
    return torch.autograd.grad(summary(x, w), [w, x], torch.eye(3).double(), is_grads_batched=True, create_graph=True)


def convolved(x, w):
    return F.conv1d(x.T[None], w.expand(2, 3, 3), padding=1).tanh()


def wrapped_round(x):
    return F.pad(x.roll(1, 0).T, (1, 1), "circular")[:, 2:].sin().sum()


def written(x, w):
    y = x.clone()
    y[1:5] = (x * w)[2:6]
    return y


def mapped_over_gradients(x, w):
    y = F.pad((x * w).cumsum(0).T, (1, 1), "circular").sin().sum(1)
    return func.vmap(lambda row: torch.autograd.grad(y, x, row, retain_graph=True)[0])(torch.eye(3).double())


def attended(x, w, keys=None):
    q = (x * w)[None, None]
    return F.scaled_dot_product_attention(q, *[q if keys is None else keys[None, None]] * 2)


# Each gives results that are as large as the field, and so must be split, and then small ones.
PROGRAMS = {
    "grad": lambda x, w: x * func.grad(loss, 1)(x, w),
    "grad of a closure": lambda x, w: x * func.grad(lambda w: loss(x, w))(w),
    "grad of a field": lambda x, w: func.grad(loss)(x, w),
    "grad of a mean": lambda x, w: func.grad(lambda x: (x.mean(0) * w).sum())(x),
    "grad_and_value": lambda x, w: x * sum(func.grad_and_value(lambda w: loss(x, w))(w)),
    "vjp": lambda x, w: x * func.vjp(lambda w: field(x, w), w)[1](x)[0],
    "vjp of ones": pulled_back,
    "vjp of a field": lambda x, w: func.vjp(lambda x: summary(x, w), x)[1](w)[0],
    "jvp": lambda x, w: func.jvp(lambda w: field(x, w), (w,), (w.cos(),))[1],
    "jvp of both": lambda x, w: func.jvp(field, (x, w), (x.cos(), w.cos()))[1],
    "dual": lambda x, w: dual(field, x, w),
    "dual through pieces": lambda x, w: dual(through_pieces, x, w),
    "dual through an FFT": lambda x, w: dual(lambda x, w: torch.fft.rfft2(x * w).real, x, w),
    "constants of a transform": lambda x, w: (
        x * func.grad(lambda v: (through_pieces(x, w).cumsum(0) * v).sin().sum())(w)
    ),
    "vjp of a plain cotangent": lambda x, w: func.vjp(lambda x: field(x, w), x)[1](torch.ones(13, 3).double() * w)[0],
    "backward of a loss's vjp": lambda x, w: func.vjp(lambda x: x.sum() * w.sum(), x)[1](w[0])[0],
    "an ensemble": lambda x, w: func.vmap(lambda w: convolved(x, w))(w.outer(w)),
    "attention to constant keys": lambda x, w: (
        x * func.grad(lambda w: attended(x.detach(), w, x.detach()).sum())(w.detach())
    ),
    "jacrev": lambda x, w: x @ func.jacrev(lambda w: summary(x, w))(w),
    "jacrev of a field": lambda x, w: func.jacrev(summary)(x, w),
    "jacfwd": lambda x, w: func.jacfwd(lambda w: field(x, w))(w),
    "hessian": lambda x, w: x @ func.hessian(lambda w: loss(x, w))(w),
    "vmap of weights": lambda x, w: func.vmap(lambda w: field(x, w))(w.outer(w)),
    "gradients of points": lambda x, w: func.vmap(func.grad(lambda w, p: (p * w).sin().sum()), (None, 0))(w, x),
    "jacobians of points": lambda x, w: func.vmap(func.jacrev(lambda p: (w.outer(w) @ p).tanh()))(x),
    "hessians of points": lambda x, w: func.vmap(func.hessian(lambda p: (w @ p).tanh()))(x),
    "jacobian": lambda x, w: x @ functional.jacobian(lambda w: summary(x, w), w, vectorize=True),
    "jacobian with a graph": lambda x, w: x @ functional.jacobian(lambda w: summary(x, w), w, True, vectorize=True),
    "jacobian of a field": lambda x, w: x * functional.jacobian(lambda x: summary(x, w), x, vectorize=True),
    "forward jacobian": lambda x, w: functional.jacobian(
        lambda w: field(x, w), w, vectorize=True, strategy="forward-mode"
    ),
    "vectorized hessian": lambda x, w: x @ functional.hessian(lambda w: loss(x, w), w, vectorize=True),
    "hvp": lambda x, w: x * functional.hvp(lambda w: loss(x, w), w, w.cos())[1],
    "batched gradients": lambda x, w: x * sum(g.sum(0) for g in batched_gradients(x, w)),
    "grad of a convolution": lambda x, w: x * func.grad(lambda w: convolved(x, w).sum())(w),
    "jvp of a convolution": lambda x, w: func.jvp(lambda w: convolved(x, w), (w,), (w,))[1],
    "jacrev of a convolution": lambda x, w: x[:, :2] @ func.jacrev(lambda w: convolved(x, w).sum((0, 2)))(w),
    "grad of attention": lambda x, w: x * func.grad(lambda w: attended(x.detach(), w).sum())(w.detach()),
    "grad of an FFT": lambda x, w: x * func.grad(lambda w: torch.fft.rfft2(x * w).abs().sum())(w),
    "grad through writes into views": lambda x, w: x * func.grad(wrapped_round)(x.detach()),
    "dual through writes into views": lambda x, w: dual(written, x, w),
    "forward jacobians of points": lambda x, w: func.vmap(func.jacfwd(lambda p: (w.outer(w) @ p).tanh()))(x),
    "vmap of autograd.grad": mapped_over_gradients,
}


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.w = function, torch.nn.Parameter(torch.randn(3))

    def forward(self, x):
        return self.function(x, self.w)


@on_ranks
def test_they_are_right_and_stay_split():
    for (name, program), cut in zip(PROGRAMS.items(), itertools.cycle(["thin", "grid"])):
        try:
            result = check(Program(program), [Input((13, 3), (0, 1))], cut)["output 0"]
            assert isinstance(result, dp.ShardTensor) and result.to_local().numel() < result.numel()
        except Exception as error:
            error.add_note(name)
            raise


@on_ranks
def test_the_gradient_of_a_functional_call_of_a_parallelized_model():
    model, x = Program(loss), torch.randn(13, 3)

    def gradient(model, x):
        return func.grad(lambda w: func.functional_call(model, {"w": w}, x))(model.w.detach())

    expected = gradient(model, x)
    assert_same(gradient(dp.parallelize(model, mesh_of(4)), cut_up(x, (0,), "thin")), expected)


@on_ranks
def test_linearize_is_refused():
    x = cut_up(torch.randn(13, 3), (0,), "thin")
    with pytest.raises(dp.LayoutError, match=r"torch\.func\.jvp"):
        func.linearize(lambda w: (x * w).sin(), torch.randn(3))
