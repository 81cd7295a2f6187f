import functools

import machine
import pytest
import torch
from cases import CASES
from harness import CUTS, assert_same, check, sizes_of
from pool import Pool
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_leaves

import domain_parallel as dp


def run_case(name, cut):
    build, inputs = CASES[name]
    check(build(), inputs, cut)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("name", CASES)
def test_same_values_and_gradients(ranks, name, cut):
    ranks.run(run_case, name, cut)


@pytest.fixture(scope="module")
def one_rank():
    pool = Pool(1)
    yield pool
    pool.close()


@pytest.mark.parametrize("name", CASES)
def test_on_one_rank(one_rank, name):
    one_rank.run(run_case, name, ({"domain": (1, 1)}, [(1,), (1,)]))


@functools.cache
def three_of_four():
    return DeviceMesh(machine.device(), [0, 1, 3])


def run_with_an_outsider(name):
    mesh, (build, inputs) = three_of_four(), CASES[name]
    program, values = build(), [spec.make().requires_grad_() for spec in inputs]
    program = program.double() if isinstance(program, torch.nn.Module) else program
    pieces = [
        dp.shard(value, mesh, spec.dims[0], sizes_of(value.shape[spec.dims[0]], (0.5, 0.2, 0.3)))
        if spec.dims
        else value
        for spec, value in zip(inputs, values)
    ]
    outputs = tree_leaves(program(*pieces))
    sum(output.abs().sum() for output in outputs).backward()
    for output, expected in zip(outputs, tree_leaves(program(*values))):
        assert output.shape == expected.shape
        if mesh.get_coordinate() is not None:
            assert_same(output, expected)
        else:
            assert output.to_local().numel() == 0 and all(value.grad is None for value in values)
            with pytest.raises(dp.LayoutError, match="outside mesh"):
                output.full_tensor()


@pytest.mark.parametrize(
    "name",
    [
        "writes through moved views",
        "plain of full size",
        "pad reflect",
        "extremes",
        "moments",
        "scores",
        "group norm, cut in space",
        "conv strided",
        "masked attention by ring",
        "causal attention by heads",
        "real fft",
    ],
)
def test_a_rank_outside_the_mesh_runs_the_same_program(ranks, name):
    ranks.run(run_with_an_outsider, name)
