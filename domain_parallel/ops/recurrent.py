"""Recurrent layers: their first state, and the fused cells that torch takes on a GPU.

A cell's `workspace` holds what its backward op reads, in the order that torch's kernels use.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._torch import private
from ..autograd.functions import on_mesh
from ..autograd.torch_function import override
from ..dispatch.plans import direct
from ..dispatch.registry import Call, OpPlan, rule
from ..tensor.base import ShardTensorBase
from .common import aten, in_float32

Tensor = torch.Tensor
Maybe = Tensor | None
Results = list[Maybe]

LAYERS = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu
STEPS = torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell


def _with_split_state(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a layer or a cell without cuDNN and oneDNN, and with its first state on the mesh.

    Torch adds the input's terms in place to the state's, so a plain first state would make it gather.
    Those libraries' ops hand an opaque buffer from one pass to the other. Without them, a layer is a loop over cells.
    """
    has_state_second = len(args) > 3 and (function in STEPS or isinstance(args[3], bool))  # not so if it is packed
    if has_state_second and isinstance(args[0], ShardTensorBase):
        (x, state, *others), mesh = args, args[0]._value.spec.mesh
        state = on_mesh(state, mesh) if isinstance(state, Tensor) else [on_mesh(part, mesh) for part in state]
        args = x, state, *others
    with private.without_cudnn(), private.without_onednn():
        return function(*args, **kwargs)


for _function in (*LAYERS, *STEPS):
    override(_function)(functools.partial(_with_split_state, _function))


def _biased(gates: Tensor, bias: Maybe) -> Tensor:
    return gates if bias is None else gates + bias


def _gru(given: Tensor, hidden: Tensor, h: Tensor, given_bias: Maybe = None, hidden_bias: Maybe = None) -> Results:
    inputs, states = _biased(given, given_bias).chunk(3, 1), _biased(hidden, hidden_bias).chunk(3, 1)
    reset, update = (inputs[0] + states[0]).sigmoid_(), (inputs[1] + states[1]).sigmoid_()
    new = inputs[2].addcmul(reset, states[2]).tanh_()
    return [new.addcmul(update, h - new), torch.cat([reset, update, new, h, states[2]], 1)]


def _gru_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> Results:
    reset, update, new, h, state = workspace.chunk(5, 1)
    of_new = aten.tanh_backward(grad * (1 - update), new)
    shared = aten.sigmoid_backward(of_new * state, reset), aten.sigmoid_backward(grad * (h - new), update)
    gates = torch.cat([*shared, of_new], 1), torch.cat([*shared, of_new * reset], 1)
    return [*gates, grad * update, *(of_gates.sum(0) if has_bias else None for of_gates in gates)]


def _lstm(given: Tensor, hidden: Tensor, c: Tensor, given_bias: Maybe = None, hidden_bias: Maybe = None) -> Results:
    i, f, g, o = _biased(_biased(given + hidden, given_bias), hidden_bias).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = (f * c).addcmul(i, g)
    return [o * c.tanh(), c, torch.cat([i, f, g, o], 1)]


def _lstm_backward(of_h: Maybe, of_c: Maybe, before: Tensor, c: Tensor, workspace: Tensor, has_bias: bool) -> Results:
    (i, f, g, o), squashed = workspace.chunk(4, 1), c.tanh()
    of_h = torch.zeros_like(c) if of_h is None else of_h
    of_c = _biased(aten.tanh_backward(of_h * o, squashed), of_c)
    sigmoid = aten.sigmoid_backward
    parts = (
        sigmoid(of_c * g, i),
        sigmoid(of_c * before, f),
        aten.tanh_backward(of_c * i, g),
        sigmoid(of_h * squashed, o),
    )
    gates = torch.cat(parts, 1)
    return [gates, of_c * f, gates.sum(0) if has_bias else None]


CELLS: dict[private.Op, Callable[..., Results]] = {
    aten._thnn_fused_gru_cell.default: _gru,
    aten._thnn_fused_gru_cell_backward.default: _gru_backward,
    aten._thnn_fused_lstm_cell.default: _lstm,
    aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_backward,
}


@rule(*CELLS)
def cell(call: Call, *args: object) -> OpPlan:
    """Run a fused cell in steps, half types in float32 as torch's kernels do."""
    dtype = call.specs[0].dtype

    def run(*args: object) -> tuple[Maybe, ...]:
        return tuple(None if result is None else result.to(dtype) for result in CELLS[call.op](*in_float32(args)))

    return direct(run)
