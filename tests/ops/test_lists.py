"""Foreach and fused ops, optimizers, clipping and gradient scaling, on lists of any mixture."""

import math

import machine
import pytest
import torch
import torch.distributed as dist
from harness import assert_same, assert_same_inside, cut_up, kernels, mesh_of, mesh_on
from pool import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing._internal import common_methods_invocations as database

import domain_parallel as dp
from domain_parallel.comm import traffic

KINDS = {
    "dtensor": lambda x: distribute_tensor(x.clone(), mesh_of(4), [Shard(0)]),
    "plain": lambda x: x.clone(),
    "thin": lambda x: cut_up(x, (0,), "thin"),
    "grid": lambda x: cut_up(x, (1, 0), "grid"),
    "fsdp": lambda x: distribute_tensor(x.clone(), mesh_of(2, 2)["data"], [Shard(0)]),
    "few": lambda x: dp.shard(x, mesh_on(3, 1), 1, (5, 2)),
    "replica": lambda x: cut_up(x, (), "uneven"),
}
MIXTURES = {
    "all": list(KINDS),
    "split": ["thin", "grid"],
    "no ShardTensor": ["plain", "fsdp", "dtensor"],
    "left to torch": ["fsdp"] * 2,
}


def values(count, dtype=torch.float64):
    return list(torch.rand(count, 9, 7, dtype=dtype) + 0.5)


def mixed(tensors, kinds=KINDS):
    return [KINDS[kind](tensor) for kind, tensor in zip(kinds, tensors, strict=True)]


def assert_all_same(found, expected, name="", **tolerance):
    for at, (got, wanted) in enumerate(zip(found, expected, strict=True)):
        assert_same_inside(got, wanted, f"{name}, element {at}", **tolerance)


def foreach_calls(count):
    """Every foreach function of torch's database, with each kind of further arguments that it takes."""
    lists, scalars = (
        [lambda make: make(values(count))] * 2,
        [lambda _: 1.5, lambda _: [0.5 + at for at in range(count)]],
    )
    further = {
        "unary": [[]],
        "binary": [lists[:1], scalars[:1], scalars[1:], [lambda _: torch.tensor(2.0)]],
        "pointwise": [
            lists,
            *([*lists, scalar] for scalar in scalars),
            [*lists, lambda _: torch.arange(count).cpu() / 2],
        ],
        "reduce": [[], *([lambda _, order=order: order] for order in (0, 1, 3.5, -1, math.inf, -math.inf))],
        "other": [lists, [lists[0], scalars[0]]],
    }
    for group, choices in further.items():
        for info in getattr(database, f"foreach_{group}_op_db"):
            for name in (info.name, info.name + "_"):
                yield from ((name, makers) for makers in choices if hasattr(torch, name))


@pytest.mark.parametrize("mixture", ["all", "no ShardTensor"])
@on_ranks
def test_every_foreach_op_on_a_mixture(mixture):
    kinds, ran = MIXTURES[mixture], 0
    for name, makers in foreach_calls(len(kinds)):
        results = []
        for make in (list, lambda tensors: mixed(tensors, kinds)):
            torch.manual_seed(0)
            first, rest = make(values(len(kinds))), [maker(make) for maker in makers]
            try:
                with dp.strict():
                    result = getattr(torch, name)(first, *rest)
            except (TypeError, RuntimeError):
                if make is not list:
                    raise
                break  # torch has no such overload
            results.append(first if name.endswith("_") else result)
        else:
            assert [type(tensor) for tensor in results[1]] == [type(tensor) for tensor in first], name
            assert_all_same(results[1], results[0], name)
            ran += 1
    assert ran > 120


@on_ranks
def test_aligned_elements_take_one_call_and_the_others_move():
    a, b = values(len(KINDS)), values(len(KINDS))
    first, second = mixed(a), mixed(b)
    torch._foreach_add_(first, second)
    with traffic() as sent, kernels() as ran:
        torch._foreach_sub_(first, second)
    assert sent.messages == 0 and ran.count("aten::_foreach_sub_") <= 2  # torch's own call, and the one on the pieces
    with traffic() as sent:
        torch._foreach_norm(first)
    assert sent.messages == 3

    x, y, row = values(1)[0], values(1)[0], torch.rand(7, dtype=torch.float64)
    targets = [KINDS["thin"](x), KINDS["dtensor"](x), KINDS["thin"](x).T[1::2], KINDS["grid"](x), KINDS["thin"](x)]
    sources = [KINDS["dtensor"](y), cut_up(y, (1,), "uneven"), y.T[1::2], row, KINDS["thin"](y).sum(0)]
    expected = torch._foreach_mul([x, x, x.T[1::2], x, x], [y, y, y.T[1::2], row, y.sum(0)])
    shapes = targets[0].sharding_shapes()
    with dp.strict():
        assert_all_same(torch._foreach_mul(targets, sources), expected)
        torch._foreach_mul_(targets, sources)
    assert_all_same(targets, expected)
    assert targets[0].sharding_shapes() == shapes
    with dp.strict(), pytest.raises(dp.LayoutError, match="into a plain tensor"):
        torch._foreach_add_([x], [targets[0]])


@on_ranks
def test_foreach_ops_are_differentiable():
    kinds, a, b = ["plain", "thin", "dtensor", "grid"], values(4), values(4)
    leaves = [
        [t.requires_grad_() for t in group]
        for group in (mixed(a, kinds), mixed(b, ["plain", "plain", "thin", "grid"]), a, b)
    ]
    for first, second in (leaves[:2], leaves[2:]):
        products = torch._foreach_mul(first, second)
        torch._foreach_addcmul_(products, second, second, 0.5)
        sum(torch._foreach_norm(products)).backward()
    assert_all_same([t.grad for t in leaves[0] + leaves[1]], [t.grad for t in a + b])


OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"maximize": True},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "RMSprop": {"centered": True, "momentum": 0.5},
    **{name: {} for name in ("Adadelta", "Adamax", "ASGD", "NAdam", "RAdam")},
}


def stepped(parameters, grads, name, **options):
    optimizer = getattr(torch.optim, name)(parameters, lr=0.1, **OPTIMIZERS.get(name, {}), **options)
    for step in range(3):
        for parameter, grad in zip(parameters, grads):
            parameter.grad = grad * (step - 0.7)
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks
def test_loop_foreach_and_fused_optimizers_agree(name):
    modes = [
        {},
        {"foreach": False},
        {"foreach": True},
        *[{"fused": True}] * (name in ("SGD", "Adam", "AdamW", "Adagrad")),
    ]
    for kinds in (MIXTURES["all"], MIXTURES["no ShardTensor"]):
        weights, grads = values(len(kinds)), values(len(kinds))
        stepped(expected := [nn.Parameter(w.clone()) for w in weights], grads, name)
        for mode in modes:
            parameters, split_grads = list(map(nn.Parameter, mixed(weights, kinds))), mixed(grads, kinds)
            with dp.strict(), traffic() as sent:
                optimizer = stepped(parameters, split_grads, name, **mode)
            assert sent.messages == 0
            assert_all_same(parameters, expected, str(mode), rtol=1e-6, atol=1e-6)
            for parameter in (p for p in parameters if isinstance(p, dp.ShardTensor | DTensor)):
                for state in (state for state in optimizer.state[parameter].values() if state.ndim):
                    assert type(state) is type(parameter) and state.to_local().shape == parameter.to_local().shape


@on_ranks
def test_foreach_is_the_default_and_other_optimizers_work():
    weights, grads, kinds = values(2), values(2), MIXTURES["split"]
    with kernels() as ran:
        stepped(list(map(nn.Parameter, mixed(weights, kinds))), mixed(grads, kinds), "Adam")
    assert "aten::_foreach_addcdiv_" in ran
    for name, dtype in (("Rprop", torch.float64), ("Adafactor", torch.float64), ("Adam", torch.complex128)):
        weights, grads = values(2, dtype), values(2, dtype)
        stepped(expected := [nn.Parameter(w.clone()) for w in weights], grads, name)
        with dp.strict():
            stepped(found := list(map(nn.Parameter, mixed(weights, kinds))), mixed(grads, kinds), name)
        assert_all_same(found, expected, name)


@on_ranks
def test_step_counts_on_another_mesh_must_be_replicated():
    def adam(weight, grad, step):
        state = [[torch.zeros_like(weight)] for _ in range(2)]
        options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0, "eps": 1e-8, "maximize": False}
        torch._fused_adam_([weight], [grad], *state, [], [step], amsgrad=False, **options)
        return weight

    (weight, grad), step, other = values(2), torch.tensor(2.0), mesh_of((2, 2))
    split = KINDS["thin"](weight.T.contiguous().T), cut_up(grad, (1,), "uneven")
    for replica in (distribute_tensor(step, other, [Replicate()] * 2), dp.ShardTensor.from_local(step, other)):
        assert_same(adam(split[0].clone(), split[1], replica), adam(weight.clone(), grad, step))
    pending = DTensor.from_local(step, other, [Partial(), Replicate()])
    for bad in (pending, dp.shard(torch.ones(4), other, 0)[0], dp.shard(torch.ones(4), mesh_on(0, 1), 0).sum()):
        with pytest.raises(dp.LayoutError, match="_fused_adam_.*state_steps.* must be replicated"):
            adam(*split, bad)


@pytest.mark.parametrize("mixture", MIXTURES)
@on_ranks
def test_clipping_takes_the_global_norm(mixture):
    kinds = MIXTURES[mixture]
    for order, foreach in ((2, None), (2, False), (1, True), (math.inf, None)):
        grads = [grad.float() if at == 2 else grad for at, grad in enumerate(values(len(kinds)))]
        norms, groups = [], (mixed(grads, kinds), [grad.clone() for grad in grads])
        for group in groups:
            parameters = [nn.Parameter(torch.zeros_like(grad)) for grad in group]
            for parameter, grad in zip(parameters, group):
                parameter.grad = grad
            with dp.strict(), traffic() as sent:
                norms.append(nn.utils.clip_grad_norm_(parameters, 0.5, order, True, foreach))
            assert sent.messages <= 4, sent  # one to each rank, and one that passes on the norm of the small mesh
            nn.utils.clip_grad_value_(parameters, 0.4, foreach)
        assert type(norms[0]) is (DTensor if mixture == "left to torch" else torch.Tensor)
        assert_all_same([norms[0], *groups[0]], [norms[1], *groups[1]], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("fused", [False, True])
@on_ranks
def test_an_overflow_on_one_rank_makes_all_skip_the_step(fused):
    weights = values(len(KINDS), torch.float32)
    for spoiled in (None, "thin", "fsdp", "few"):
        parameters = list(map(nn.Parameter, mixed(weights)))
        optimizer, scaler = (
            torch.optim.SGD(parameters, 1, fused=fused),
            torch.amp.GradScaler(machine.device(), init_scale=4),
        )
        scaler.scale(torch.ones(()))
        for kind, parameter in zip(KINDS, parameters):
            parameter.grad = torch.full_like(parameter, 4)
            if kind == spoiled and dist.get_rank() == 3:
                parameter.grad.to_local()[0, 0] = math.inf
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == (2 if spoiled else 4)
        assert_all_same(parameters, [weight - (not spoiled) * 1 for weight in weights], spoiled)
