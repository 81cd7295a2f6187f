"""Rules for the user's own ops."""

import pytest
import torch
import torch.nn.functional as F
from harness import CUTS, Input, check, cut_up
from torch import Tensor

import domain_parallel as dp

FIELD = Input((2, 15, 12), (1, 2))


def custom(name, **rule):
    def define(function):
        op = torch.library.custom_op(f"tests::{name}", function, mutates_args=())
        op.register_fake(function)
        if rule:
            dp.register_rule(op, **rule)
        return op

    return define


@custom("blend", pointwise=True)
def blend(a: Tensor, b: Tensor, share: float) -> Tensor:
    return a.conj() * share + b * (1 - share)


@custom("project", factors="...ik,kj->...ij")
def project(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight


@custom("ranked", factors="b_j->b_j")
def ranked(x: Tensor) -> Tensor:
    return x.sort(1).values


@custom("smooth", stencil={-2: 2, -1: 1})
def smooth(x: Tensor, kernel: Tensor) -> Tensor:
    return F.conv2d(F.pad(x[:, None], (1, 1, 2, 2), "replicate"), kernel[None, None])[:, 0]


@custom("laplace", stencil={1: 1, 2: 1}, periodic=True)
def laplace(x: Tensor) -> Tensor:
    return sum(x.roll(shift, dim) for shift in (-1, 1) for dim in (1, 2)) - 4 * x


laplace.register_autograd(lambda ctx, grad: laplace(grad))


@custom("squares")
def squares(z: Tensor) -> Tensor:
    return z * z.conj()


@custom("handled", handler=lambda x: x * 3)
def handled(x: Tensor) -> Tensor:
    return x + x + x


PROGRAMS = {
    "pointwise": (
        lambda x, y: blend(x.detach(), y.detach(), 0.3),
        [Input(FIELD.shape, (1, 2), dtype=torch.cdouble), Input((12,), (0,))],
    ),
    "factors": (lambda x, w: project(x.detach(), w.detach()), [FIELD, Input((12, 3))]),
    "whole dim": (lambda x: ranked(x.detach()), [FIELD]),
    "stencil": (lambda x, k: smooth(x.detach(), k.detach()), [FIELD, Input((5, 3))]),
    "periodic stencil": (laplace, [FIELD]),
    "handler": (lambda x: handled(x.detach()), [FIELD]),
}


def run_program(name, cut):
    check(*PROGRAMS[name], cut)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_rule_keeps_the_op_split(ranks, name, cut):
    ranks.run(run_program, name, cut)


def run_without_a_fitting_rule():
    with pytest.warns(dp.GatherWarning, match="tests.squares"):
        check(lambda z: squares(z.detach()), [Input((9,), (0,), dtype=torch.cdouble)], "thin", gathers=True)
    with pytest.raises(dp.LayoutError, match="does not fit"):
        ranked(cut_up(torch.ones(9, 2), (0,), "thin"))


def test_an_op_without_a_rule_gathers_and_a_rule_must_fit(ranks):
    ranks.run(run_without_a_fitting_rule)


@pytest.mark.parametrize(
    ("op", "rule", "words"),
    [
        (squares, {}, "exactly one"),
        (squares, {"pointwise": True, "factors": "i->i"}, "exactly one"),
        (squares, {"factors": "i+j"}, "must read like"),
        (squares, {"stencil": {0: -1}}, "dims to widths"),
        (len, {"pointwise": True}, "not a torch.library op"),
    ],
)
def test_bad_rules_are_refused(op, rule, words):
    with pytest.raises((TypeError, ValueError), match=words):
        dp.register_rule(op, **rule)
