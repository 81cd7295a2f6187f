"""Code that takes a raw pointer gets an error that names the way out, and never a piece for the whole."""

import ctypes

import numpy as np
import pytest
import torch
from harness import assert_same, cut_up, mesh_of
from pool import on_ranks
from torch.distributed.tensor import Replicate

import domain_parallel as dp

pytestmark = pytest.mark.cpu_only

library = torch.library.Library("pointer_tests", "DEF")
library.define("composite(Tensor x) -> Tensor")
# As a C++ kernel that is registered for no device in particular, this gets the ShardTensor itself.
library.impl("composite", lambda x: torch.from_dlpack(torch._C._to_dlpack(x)), "CompositeImplicitAutograd")

TAKERS = {
    "ctypes": lambda x: ctypes.c_void_p(x.data_ptr()),
    "const pointer": lambda x: x.const_data_ptr(),
    "to_dlpack": lambda x: torch.utils.dlpack.to_dlpack(x),
    "from_dlpack": np.from_dlpack,
    "op": torch.ops.pointer_tests.composite,
}


@pytest.mark.parametrize("taker", TAKERS)
@on_ranks
def test_every_rank_is_told_the_way_out(taker):
    x = cut_up(torch.randn(13, 4), (0,), "thin")
    for tensor in (x, x.sum(0)):
        with pytest.raises(dp.LayoutError, match="not a ShardTensor.*to_local.*register_rule"):
            TAKERS[taker](tensor)


@on_ranks
def test_an_extension_in_a_model_is_told_too():
    class Model(torch.nn.Module):
        def forward(self, x):
            return torch._C._to_dlpack(x)  # a C function, which knows nothing of __torch_function__

    with pytest.raises(RuntimeError) as raised:
        dp.parallelize(Model(), mesh_of(4))(cut_up(torch.randn(13, 4), (0,), "thin"))
    assert "not a ShardTensor" in raised.value.__notes__[0]


@on_ranks
def test_a_replica_has_an_address():
    values = torch.randn(13, 4)
    x = cut_up(values, (0,), "thin").redistribute(placements=[Replicate()])
    assert list((ctypes.c_float * 52).from_address(x.data_ptr())) == values.flatten().tolist()
    assert_same(torch.from_dlpack(torch.to_dlpack(values)), values)


@on_ranks
def test_torch_may_still_tell_tensors_apart_and_profile_them():
    values = torch.randn(13, 4)
    x = cut_up(values, (0,), "thin").requires_grad_()
    with torch.profiler.profile(record_shapes=True, profile_memory=True):
        (x * 2).sum().item()
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        x.sin().sum().backward()
    assert_same(x.grad, values.cos())
