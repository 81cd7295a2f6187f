"""`_spec` and the registrations of handlers, as code that was written for PhysicsNeMo uses them."""

import pytest
import torch
from harness import CUTS, Input, check, cut_up
from pool import on_ranks
from torch import Tensor
from torch.distributed.tensor import Partial, Shard
from torch.overrides import handle_torch_function, has_torch_function

from domain_parallel import ShardTensor


def scaled(x, weight, power=1):
    if has_torch_function((x, weight)):
        return handle_torch_function(scaled, (x, weight), x, weight, power=power)
    return x**power * weight


def cubed(x):
    return handle_torch_function(cubed, (x,), x) if has_torch_function((x,)) else x**3


def on_pieces(func, types, args, kwargs):
    (x, weight), spec = args, args[0]._spec
    assert types == (ShardTensor,)
    pending = [Partial() if placement.is_shard() else placement for placement in spec.placements]
    piece = func(x.to_local(), weight.to_local(grad_placements=pending), **kwargs)
    return ShardTensor.from_local(piece, spec.mesh, spec.placements, sharding_shapes=spec.sharding_shapes())


def twice_the_piece(x):
    return ShardTensor.from_local(x.to_local() * 2, x._spec.mesh, x._spec.placements, x._spec.sharding_shapes())


ShardTensor.register_function_handler(scaled, on_pieces)
ShardTensor.register_function_handler(cubed, lambda func, types, args, kwargs: func(*args, **kwargs) * 1)
ShardTensor.register_named_function_handler("handler_tests.named.default", lambda f, t, args, k: args[0] * 3)


@torch.library.custom_op("handler_tests::named", mutates_args=())
def named(x: Tensor) -> Tensor:
    return x * 3


@torch.library.custom_op("handler_tests::doubled", mutates_args=())
def doubled(x: Tensor) -> Tensor:
    return x * 2


named.register_autograd(lambda ctx, grad: grad * 3)
doubled.register_autograd(lambda ctx, grad: doubled(grad))
ShardTensor.register_dispatch_handler(torch.ops.handler_tests.doubled.default, twice_the_piece)


@pytest.mark.parametrize("cut", CUTS)
@on_ranks
def test_handlers_are_called_as_physicsnemo_calls_them(cut):
    def program(x, weight):
        return scaled(x, weight, power=2), cubed(x), named(x), doubled(x)

    check(program, [Input((9, 7, 3), (0, 1)), Input((3,))], cut)


@on_ranks
def test_the_spec_describes_the_cut():
    x = cut_up(torch.ones(10, 6, 2), (0, 1), "grid")
    spec, (row, column) = x._spec, x.device_mesh.get_coordinate()
    assert spec.mesh is x.device_mesh and spec.placements == (Shard(0), Shard(1))
    assert spec.tensor_meta == ((10, 6, 2), (12, 2, 1), torch.float32) and spec.shape == x.shape
    assert spec.local_shape == x.to_local().shape == ((6, 4)[row], (2, 4)[column], 2)
    assert spec.sharding_shapes(0) == tuple((rows, (2, 4)[column], 2) for rows in (6, 4))
    assert spec.sharding_shapes() == x.sharding_shapes() and spec.offsets() == (6 * row, 2 * column)
    assert {spec} == {x.sin()._spec} != {cut_up(torch.ones(10, 6, 2), (0, 1), "grid", reverse=True)._spec}


def test_bad_registrations_are_refused():
    with pytest.raises(TypeError, match="func must be callable"):
        ShardTensor.register_function_handler("scaled", on_pieces)
    with pytest.raises(TypeError, match="must be a string"):
        ShardTensor.register_named_function_handler(scaled, on_pieces)
