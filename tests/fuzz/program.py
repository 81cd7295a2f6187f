"""What a program is, and how it runs, in one process or on a mesh."""

import copy
import re
from itertools import groupby
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Replicate
from torch.utils.checkpoint import checkpoint

import domain_parallel as dp

# The meshes for each number of ranks.
MESHES = {3: {"line": (3,)}} | {a * b: {"line": (a * b,), "grid": (a, b)} for a, b in [(2, 2), (2, 4), (3, 3)]}
INSIDE = "| "  # begins a line that runs inside the `forward` of a parallelized module
NAME = re.compile(r"\b[xpwv]\d+\b")  # x: split input, p: plain tensor, w: parameter, v: result
DECLARATION = re.compile(r"[xpw]\d+ = ")


class Program(NamedTuple):
    mesh: str
    lines: list[str]

    def __str__(self):
        return "\n".join([f"# mesh {self.mesh}", *self.lines])

    @classmethod
    def parse(cls, text):
        lines = [line for line in text.splitlines() if not line.startswith("#")]
        return cls("grid" if "# mesh grid" in text else "line", lines)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        ctx.save_for_backward(t)
        return t.sin(), t * 2

    @staticmethod
    def backward(ctx, a, b):
        return a * ctx.saved_tensors[0].cos() + 2 * b


def is_sharded(t):
    return isinstance(t, dp.ShardTensor)


def ints(seed, size, *shape):
    return torch.randint(size, shape, generator=torch.Generator().manual_seed(seed))


def loss(*tensors):
    parts = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors]
    return sum((t * (t.detach() + 0.3).cos()).sum() for t in parts)


def whole(t):
    return t.full_tensor() if is_sharded(t) else t.clone()


def replicate(t):
    return (t.redistribute(placements=[Replicate()]) if is_sharded(t) else t).clone()


def look_at_piece(t):
    """Ask for this rank's piece, unless a sum is pending."""
    if is_sharded(t) and not any(placement.is_partial() for placement in t.placements):
        t.to_local()


def first_after_write(tensors, factor):
    """Scale the last tensor in place, and return the first: it shows whether the two share memory."""
    tensors[-1].detach().mul_(factor)
    return tensors[0]


def vocabulary(mesh=None, noise=0.0, noise_seed=0):
    """What a program may call. Without a mesh, the functions that cut and join only copy."""

    def rand(seed, *shape):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        if noise:
            values += noise * torch.randn(shape, generator=torch.Generator().manual_seed(seed + 7919 * noise_seed))
        return values

    def param(seed, *shape):
        return torch.nn.Parameter(rand(seed, *shape) / 2)

    def shard(t, dim, sizes):
        return dp.shard(t, mesh, dim, sizes) if mesh else t

    def cut(t, dim, sizes):
        return shard(t, dim, sizes).clone()

    def is_rank(rank):
        return not mesh or dist.get_rank() == rank

    functions = [rand, param, shard, cut, is_rank, ints, loss, whole, replicate, look_at_piece, first_after_write]
    return {"torch": torch, "F": F, "copy": copy} | {f.__name__: f for f in (*functions, checkpoint, Twice)}


class Model(torch.nn.Module):
    def forward(self, x, lines, step):
        for line in lines:
            step(line)


def execute(lines, scope, mesh=None, after=lambda line: None):
    """Run the declarations, then the other lines. `scope["line"]` is the line in progress."""

    def step(line):
        scope["line"] = line
        exec(line.removeprefix(INSIDE), scope)
        after(line)

    declared = [line for line in lines if DECLARATION.match(line)]
    for line in declared:
        step(line)
    model = Model()
    model.weights = torch.nn.ParameterList(t for name, t in variables(scope).items() if name[0] == "w")
    if mesh:
        dp.parallelize(model, mesh)
    for inside, group in groupby((line for line in lines if line not in declared), lambda s: s.startswith(INSIDE)):
        if inside:
            model(scope["x0"], group, step)
        else:
            for line in group:
                step(line)


def variables(scope):
    return {name: t for name, t in scope.items() if NAME.fullmatch(name) and isinstance(t, torch.Tensor)}


def observe(scope):
    """Every variable and gradient, as (requires_grad, array)."""
    found = {}
    for name, t in variables(scope).items():
        found[name] = t
        if (t.is_leaf or t.retains_grad) and t.grad is not None:
            found[f"{name}.grad"] = t.grad
    with torch.no_grad():
        for name, t in found.items():
            scope["line"] = f"reading {name}"
            plain = t.full_tensor() if is_sharded(t) else t
            found[name] = t.requires_grad, plain.detach().resolve_conj().resolve_neg().numpy().copy()
    return found
