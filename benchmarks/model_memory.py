"""Each tested model's peak memory on one of two ranks, against one process: python benchmarks/model_memory.py

It counts tensor allocations, so the machine need not be quiet. It needs the packages of `make test-models`, and writes
its table into docs/benchmarks.md.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.metadata
import io
import re
import sys
from pathlib import Path

import torch
from measure import Step, Team, peak_bytes, table, write_between_markers
from torch.utils._pytree import tree_leaves

import domain_parallel as dp

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))

from tested_models import MODELS  # noqa: E402

mesh = functools.cache(lambda: dp.init_mesh(device_type="cpu"))


def held(tensor: torch.Tensor) -> int:
    """The bytes of a tensor on this rank."""
    tensor = tensor.detach()
    if isinstance(tensor, dp.ShardTensor):
        return tensor.to_local().nbytes
    return (
        tensor.nbytes if tensor.layout == torch.strided else sum(t.nbytes for t in (tensor.values(), tensor._indices()))
    )


def training_step(name: str, split: bool) -> tuple[Step, list[torch.Tensor], torch.nn.Module]:
    model, shapes = MODELS[name].build(MODELS[name].scale)
    inputs = [shape.make().float() for shape in shapes]
    if split:
        model = dp.parallelize(model, mesh(), **MODELS[name].options)
        inputs = [dp.shard(x, mesh(), shape.dims[0]) if shape.dims else x for x, shape in zip(inputs, shapes)]

    def step() -> None:
        model.zero_grad()
        with dp.strict(), contextlib.redirect_stdout(io.StringIO()):
            sum(output.square().mean() for output in tree_leaves(model(*inputs)) if output.requires_grad).backward()

    return step, inputs, model


def measured(name: str, split: bool) -> tuple[int, str]:
    """The peak of a second step, with the inputs, weights and buffers; and the shape of the largest input."""
    torch.manual_seed(0)
    step, inputs, model = training_step(name, split)
    step()
    model.zero_grad()
    before = sum(map(held, (*inputs, *model.parameters(), *model.buffers())))
    return before + peak_bytes(step), " x ".join(f"{size:,}" for size in max(inputs, key=torch.numel).shape)


def release(package: str) -> str:
    name = importlib.metadata.packages_distributions()[package][0]
    return f"{name} {'.'.join(importlib.metadata.version(name).split('.')[:2])}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="measure only these models, and write nothing")
    pattern, rows = parser.parse_args().pattern, []
    with Team(1) as alone, Team(2) as split:
        for name in filter(re.compile(pattern).search, MODELS):
            (one, shape), (two, _) = alone.call(measured, name, False)[0], max(split.call(measured, name, True))
            package, _, model = name.partition(" ")
            rows.append(
                [release(package), model, shape, f"{one / 2**20:,.0f}", f"{two / 2**20:,.0f}", f"{two / one:.2f}"]
            )
            print(*rows[-1], sep=" | ", flush=True)
    head = ["Package", "Model", "Largest input", "One process, MiB", "A rank, MiB", "Share"]
    if not pattern:
        text = f"{table(head, rows)}\n\nMeasured on CPUs, with torch {torch.__version__.split('+')[0]}."
        write_between_markers(ROOT / "docs" / "benchmarks.md", "models", text)


if __name__ == "__main__":
    main()
