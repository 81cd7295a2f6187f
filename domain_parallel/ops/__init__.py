"""The rules, one file for each family of ops. Importing a file registers its rules."""

from . import assemble, attention, conv, create, fft, matmul, norm, pad, pointwise, random, reduce, select, view

__all__ = [
    "assemble",
    "attention",
    "conv",
    "create",
    "fft",
    "matmul",
    "norm",
    "pad",
    "pointwise",
    "random",
    "reduce",
    "select",
    "view",
]
