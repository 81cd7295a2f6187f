"""The table of cases in the dtypes that GPUs are used in. These reach kernels that float64 does not."""

import dataclasses

import pytest
import torch
from cases import CASES
from harness import check
from pool import on_ranks
from torch.nn.attention import SDPBackend, sdpa_kernel

KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def in_single_precision(inputs):
    return [dataclasses.replace(i, dtype=torch.complex64 if i.dtype.is_complex else torch.float32) for i in inputs]


class UnderAutocast(torch.nn.Module):
    def __init__(self, program, dtype):
        super().__init__()
        self.program, self.dtype = program, dtype

    def forward(self, *inputs):
        # Without cuDNN's attention, which alone does not give zeros for a row that is masked whole.
        with torch.autocast("cuda", self.dtype), sdpa_kernel(KERNELS):
            return self.program(*inputs)


@pytest.mark.parametrize("name", CASES)
@on_ranks
def test_in_float32(name):
    build, inputs = CASES[name]
    check(build(), in_single_precision(inputs), "thin", relative=2e-4)


@pytest.mark.parametrize("name", [name for name in CASES if name != "entropies"])  # torch refuses that one
@on_ranks
def test_under_autocast(name):
    build, inputs = CASES[name]
    for dtype, cut in ((torch.float16, "uneven"), (torch.bfloat16, "grid")):
        check(UnderAutocast(build(), dtype), in_single_precision(inputs), cut, relative=16 * torch.finfo(dtype).eps)
