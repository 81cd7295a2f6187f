"""Operands on different devices, as torch treats them.

Meta kernels see no devices, and a real kernel would raise only on the ranks that hold a piece. `explain` plays on
the CPU whatever devices a model names, so there they may be mixed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._torch import private
from ..comm.mesh import is_playing
from ..tensor.spec import Spec

aten: Any = torch.ops.aten

# These take a second operand from any device.
CROSSING = {
    aten.copy,
    aten.copy_,
    aten.is_same_size,
    aten._has_compatible_shallow_copy_type,
    aten._has_same_storage_numel,
}
# These take indices from the CPU, for a tensor on any device.
INDEXING = {
    aten.index,
    aten._unsafe_index,
    aten.index_put,
    aten.index_put_,
    aten._index_put_impl_,
    aten._unsafe_index_put,
}


def _is_scalar_on_host(spec: Spec) -> bool:
    return spec.ndim == 0 and spec.form.device.type == "cpu"


def result_device(op: private.Op, specs: Sequence[Spec]) -> torch.device:
    if op.overloadpacket in CROSSING:
        return specs[0].form.device
    if is_playing() and any(spec.form.device == spec.mesh.device for spec in specs):
        return specs[0].mesh.device
    return next((spec.form.device for spec in specs if spec.form.device.type != "cpu"), specs[0].form.device)


def indexes_from_host(op: private.Op, specs: Sequence[Spec], indices: Any) -> bool:
    """Whether this is an indexing op on a device whose `indices`, its second argument, are not all there yet."""
    if op.overloadpacket not in INDEXING or specs[0].form.device.type == "cpu":
        return False
    return any(index is not None and index.form.device.type == "cpu" for index in indices)


def require_one_device(op: private.Op, specs: Sequence[Spec]) -> None:
    """Raise torch's error unless all operands are on one device. A scalar on the CPU that is only read is free."""
    if op.namespace != "aten" or op.overloadpacket in CROSSING or is_playing():
        return
    is_fixed = bool(private.written_arguments(op)) or op.overloadpacket in INDEXING
    placed = [spec for at, spec in enumerate(specs) if not _is_scalar_on_host(spec) or (is_fixed and at == 0)]
    if len(devices := list(dict.fromkeys(spec.form.device for spec in placed))) > 1:
        raise RuntimeError(
            f"{op}: Expected all tensors to be on the same device, but found at least two devices, "
            f"{devices[0]} and {devices[1]}!"
        )
