"""The verdict on a program: what the ranks make of it, against what one process makes of it."""

import functools
import math
import re
import traceback
import warnings
from typing import NamedTuple

import numpy as np
import torch
from internals import forget_warnings, held_whole, is_spread
from program import NAME, execute, is_sharded, observe, variables, vocabulary
from ranks import Pool, alone
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import domain_parallel as dp

VERDICTS = ("ok", "wrong", "error", "hang", "refused", "gathered", "silent")
FAILURES = ("wrong", "error", "hang")
SMALLEST_DOMAIN = 40  # elements; below that, any temporary may be as large as the domain


class Result(NamedTuple):
    verdict: str
    detail: str = ""

    @property
    def kind(self):
        """What results with the same cause have in common."""
        text = "" if self.verdict in ("wrong", "hang") else self.detail.split(" @ ")[0]
        return self.verdict, re.sub(r"[\d\[\](), /-]+", " ", text)[:90]


def reference(program, **noise):
    """What one process finds, and whether the program overwrites a tensor that autograd saved.

    Torch refuses such a program, but with saved tensors copied it still has a right answer.
    """
    try:
        execute(program.lines, scope := vocabulary(**noise))
        return observe(scope), False
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):
        execute(program.lines, scope := vocabulary(**noise))
    return observe(scope), True


def has_single_precision(found):
    return any(array.dtype in (np.float32, np.complex64) for _, array in found.values())


def difference(got, expected):
    """The first difference in words, or None."""
    tolerance = 2e-4 if has_single_precision(expected) else 1e-8
    for name in {**expected, **got}:
        if name not in got or name not in expected:
            return f"{name} is {'missing' if name in expected else 'there, but should be None'}"
        (needs_a, a), (needs_b, b) = got[name], expected[name]
        if (needs_a, a.dtype, a.shape) != (needs_b, b.dtype, b.shape):
            return f"{name} is {a.dtype}{a.shape} requires_grad={needs_a}, not {b.dtype}{b.shape} {needs_b}"
        a, b = a.astype(complex), b.astype(complex)
        if b.size and not (error := np.abs(a - b).max()) <= tolerance * max(1, np.abs(b).max()):
            return f"{name} is off by {error:.2g}"
    return None


def is_stable(program, expected):
    """Whether noise in the inputs leaves the results alone. One that compares two equal sums has no one answer."""
    noise = 1e-6 if has_single_precision(expected) else 1e-12
    return not any(difference(reference(program, noise=noise, noise_seed=n)[0], expected) for n in range(1, 7))


class Largest(TorchDispatchMode):
    """Finds the elements of the largest plain tensor that any op makes, the ops on pieces included."""

    elements, op = 0, None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if dp.ShardTensor in types:
            return NotImplemented
        results = func(*args, **(kwargs or {}))
        for t in tree_leaves(results):
            counts = type(t) is torch.Tensor and t.is_cpu and t.dtype != torch.uint8 and not func.is_view
            if counts and t.numel() > self.elements:
                self.elements, self.op = t.numel(), func
        return results


def largest_tensor(program, mesh=None):
    """Run again, and give the size of the largest tensor but the inputs, its op, and that of the largest uncut one."""
    largest, scope = Largest(), vocabulary(mesh)

    def forget_inputs(line):
        if line.startswith("x"):
            largest.elements = 0

    with largest:
        execute(program.lines, scope, mesh, forget_inputs)
    uncut = [t for t in variables(scope).values() if not (is_sharded(t) and is_spread(t))]
    return largest.elements, str(largest.op), max((t.numel() for t in uncut), default=0)


def run_on_rank(program, mesh, watch_memory):
    scope, silent, seen = vocabulary(mesh), [], set()

    def note_lost_cut(line):
        """Note a line that takes a large split tensor, and leaves a large whole one on every rank."""
        tensors = variables(scope)
        if "x0" not in tensors or (domain := tensors["x0"].numel()) < SMALLEST_DOMAIN:
            return
        ours = {name: t for name, t in tensors.items() if is_sharded(t)}
        large = {name for name, t in ours.items() if held_whole(t) >= domain} - seen
        operands = {name: tensors[name] for name in NAME.findall(line) if name in tensors}
        spread = any(name in ours and is_spread(t) and t.numel() >= domain for name, t in operands.items())
        was_whole = any(name in seen or (name not in ours and t.numel() >= domain) for name, t in operands.items())
        if large & set(operands) and spread and not was_whole and not re.search(r"whole|replicate", line):
            silent.append(line)
        seen.update(large)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        forget_warnings()
        try:
            execute(program.lines, scope, mesh, note_lost_cut)
            found = observe(scope)
            memory = largest_tensor(program, mesh) if watch_memory else None
        except Exception as error:
            frames = [f for f in traceback.extract_tb(error.__traceback__) if "domain_parallel" in f.filename]
            place = f"{frames[-1].filename.split('domain_parallel/')[-1]}:{frames[-1].lineno}" if frames else "torch"
            text = f"{type(error).__name__} ({place}): {' '.join(str(error).split())[:170]}"
            return {"error": text, "line": scope.get("line")}
    gathers = [str(w.message).split(",")[0] for w in caught if issubclass(w.category, dp.GatherWarning)]
    return {"found": found, "gathers": gathers, "silent": silent, "memory": memory}


class Judge:
    """Runs programs on a pool, which it restarts when one leaves the ranks out of step."""

    def __init__(self, ranks, watch_memory):
        self.pool = Pool(ranks, functools.partial(run_on_rank, watch_memory=watch_memory))
        self.watch_memory = watch_memory

    def __call__(self, program, seconds):
        """A Result, or None if the program is invalid or has no one right answer."""
        if not program or not (right := alone(reference, program)):
            return None
        expected, overwrites_saved = right
        if not all(np.isfinite(array).all() for _, array in expected.values()):
            return None
        answers = self.pool.answers(program, seconds)
        if errors := [answer for _, answer in sorted(answers.items()) if "error" in answer]:
            return self._of_errors(errors, overwrites_saved)
        if len(answers) < self.pool.size:
            result = Result("hang", f"only ranks {sorted(answers)} answered{self.pool.stacks()}")
            self.pool.close()
            return result
        for rank, answer in answers.items():
            if problem := difference(answer["found"], expected):
                note = ", and torch refuses the program" if overwrites_saved else ""
                return (
                    Result("wrong", f"{problem} on rank {rank}{note}") if alone(is_stable, program, expected) else None
                )
        if answers[0]["gathers"]:
            return Result("gathered", answers[0]["gathers"][0])
        if self.watch_memory and not overwrites_saved:
            least, op, uncut = min(answer["memory"] for answer in answers.values())
            most, *_ = alone(largest_tensor, program) or [math.inf]
            if least >= max(most, expected["x0"][1].size, 2 * uncut, SMALLEST_DOMAIN):
                return Result("silent", f"{op} @ every rank makes {least} elements, and one process at most {most}")
        return Result("silent", "a result @ " + answers[0]["silent"][0]) if answers[0]["silent"] else Result("ok")

    def _of_errors(self, errors, overwrites_saved):
        lines, text = {answer["line"] for answer in errors}, errors[0]["error"]
        alike = len(errors) == self.pool.size and len(lines) == 1
        if not alike or None in lines:
            self.pool.close()
        if not alike:
            return Result("error", f"{text} ON SOME RANKS @ {errors[0]['line']}")
        if overwrites_saved and "modified" in text:
            return Result("ok")
        return Result("refused" if text.startswith("LayoutError") else "error", f"{text} @ {errors[0]['line']}")
