"""The forms of an op's results, from torch's meta kernels.

Those are mostly Python, and take longer than the rest of a plan, while a point cloud has new sizes in every step. But
many ops ask of sizes only which are equal, or one. For these each size is replaced by a prime and the answer is kept.
Every stride of a dense tensor is then a product of primes, and can be translated back.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .._torch import private
from ..tensor.spec import TensorMeta

PRIMES = (11, 13, 17, 19, 23, 29, 31, 37)  # above the correction that a variance is likely to have

_OTHERS = ("mm", "bmm", "addmm", "baddbmm", "_softmax", "_softmax_backward_data", "_to_copy")
_NORMS = ("native_layer_norm", "native_layer_norm_backward")  # their one list of integers is a list of sizes


class MetaResults(NamedTuple):
    forms: list[TensorMeta | None]
    container: type[list[Any]] | type[tuple[Any, ...]] | None  # None for a single tensor


def results_on_meta(op: private.Op, args: Sequence[Any], kwargs: dict[str, Any]) -> MetaResults:
    """Run an op on arguments in which forms stand for the tensors."""
    if _asks_only_for_equal_sizes(op):
        primes = _Primes(arg for arg in args if isinstance(arg, TensorMeta))
        with contextlib.suppress(KeyError, RuntimeError, IndexError):  # an error should name the real sizes
            known = [primes.argument(op, arg) for arg in args]
            found = _kept(
                op, torch.get_default_dtype(), *known, **{k: primes.argument(op, v) for k, v in kwargs.items()}
            )
            return MetaResults([form and primes.restored(form) for form in found.forms], found.container)
    return _run(op, args, kwargs)


def _with_tensors(arg: Any) -> Any:
    if type(arg) in (list, tuple):
        return list(map(_with_tensors, arg))
    return arg.meta() if isinstance(arg, TensorMeta) else arg


def _run(op: private.Op, args: Sequence[Any], kwargs: dict[str, Any]) -> MetaResults:
    operands = _with_tensors(args), {name: _with_tensors(arg) for name, arg in kwargs.items()}
    try:
        found = private.run_on_meta(op, *operands)
    except RuntimeError as error:  # meta kernels take their tensors for CUDA's, and the CPU's kernel may ask less
        first = args[0] if args else None
        if isinstance(error, NotImplementedError) or not isinstance(first, TensorMeta) or first.device.type != "cpu":
            raise
        try:
            found = private.run_on_meta_as(first.device, op, *operands)
        except RuntimeError:
            raise error from None
    container = list if isinstance(found, list) else tuple if isinstance(found, tuple) else None
    return MetaResults([None if t is None else TensorMeta.of(t) for t in (found if container else [found])], container)


@functools.lru_cache(maxsize=4096, typed=True)
def _kept(op: private.Op, default_dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> MetaResults:
    return _run(op, args, kwargs)


@functools.cache
def _asks_only_for_equal_sizes(op: private.Op) -> bool:
    is_tagged = any(tag.name in ("pointwise", "reduction") for tag in op.tags)
    is_functional = op.namespace == "aten" and not op.is_view and not private.written_arguments(op)
    return is_functional and (is_tagged or op.overloadpacket.__name__ in (*_OTHERS, *_NORMS))


class _Primes:
    """A prime for each size above one of some tensors."""

    def __init__(self, forms: Iterable[TensorMeta]) -> None:
        sizes = dict.fromkeys(size for form in forms for size in form.shape if size > 1)
        self.of = {1: 1, **dict(zip(sizes, PRIMES))}

    def _form(self, form: TensorMeta) -> TensorMeta:
        """The form with primes for its sizes. A KeyError if it is empty or has gaps, or the primes have run out."""
        strides, real, prime = {0: 0, 1: 1}, 1, 1
        for stride, size in sorted(zip(form.strides, form.shape)):
            if stride and size != 1:
                real, prime = real * size, prime * self.of[size]
                strides[real] = prime
        shape = tuple(self.of[size] for size in form.shape)
        return TensorMeta(shape, tuple(strides[stride] for stride in form.strides), 0, *form[3:])

    def argument(self, op: private.Op, arg: object) -> object:
        """An argument with primes for its sizes, in a form that can be a key."""
        if isinstance(arg, TensorMeta):
            return self._form(arg)
        if not isinstance(arg, list | tuple):
            return arg
        is_sizes = op.overloadpacket.__name__ in _NORMS and all(type(size) is int for size in arg)
        return tuple(self.of[size] for size in arg) if is_sizes else tuple(arg)

    def restored(self, form: TensorMeta) -> TensorMeta:
        """The form with the real sizes."""

        def real(number: int) -> int:
            return number and math.prod(size ** _power(prime, number) for size, prime in self.of.items() if prime > 1)

        return TensorMeta(tuple(map(real, form.shape)), tuple(map(real, form.strides)), *form[2:])


@functools.lru_cache(maxsize=4096)
def _power(prime: int, number: int) -> int:
    return 0 if number % prime else 1 + _power(prime, number // prime)
