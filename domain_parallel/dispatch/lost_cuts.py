"""Fields that have lost their cut, and get that of the model's input again.

A few coefficients of a field are whole on every rank, and the field that is made of them is lazy. Usually it meets a
tensor with a cut. Where it does not, as in a stack of spectral layers, every rank would compute all of it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..layout.cut import Layout
from ..tensor.base import wrap_piece
from ..tensor.spec import Spec, copy_form
from ..tensor.storage import ShardStorage
from . import saved_specs
from .fallback import layout_like

FIELD = 1 / 16  # of the input's size: what is smaller may have one of its extents by chance


def _is_lost(spec: Spec) -> bool:
    """Whether it is lazy and has no cut on some mesh axis, although it descends from split data."""
    return spec.deferred and not spec.loose and spec.layout.has_free_axis


def meet_no_cut(operands: Sequence[Spec]) -> bool:
    """Whether an op would compute a lazy operand whole along some mesh axis."""
    axes = {axis for spec in operands for axis in spec.layout.used_axes}
    return any(map(_is_lost, operands)) and len(axes) < sum(size > 1 for size in operands[0].layout.mesh)


def regained(spec: Spec) -> Layout | None:
    """The cut that the input of the running forward pass gives a lost field, if it gives any."""
    field = getattr(saved_specs.state.forward, "field", None)
    if field is None or field.mesh is not spec.mesh or not _is_lost(spec):
        return None
    like = layout_like(spec.shape, [field.layout.complete]).splits
    layout = spec.layout.refined_by(s for s in like if s.dim is not None and not spec.layout.splits_on(s.dim))
    return layout if layout != spec.layout and layout.numel >= FIELD * field.layout.numel else None


def with_cut(tensor: Any, value: ShardStorage) -> Any:
    """A lost field, computed for this rank's piece; any other tensor as it is."""
    if (layout := regained(value.spec)) is None:
        return tensor
    return wrap_piece(value.copy(layout), layout, value.spec.mesh, copy_form(value.spec.form))
