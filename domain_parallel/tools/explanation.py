"""The result of `explain`, and its table."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..errors import Gather
from ..layout.cut import Layout
from .dry_run import BEFORE, GRADIENTS, LOSS, UPDATE, Play
from .hardware import Hardware

HEAD = ("module", "output", "cut", "imbalance", "activations", "sent", "messages")


def size_text(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def time_text(seconds: float) -> str:
    return (
        f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s" if seconds < 99 else f"{seconds:,.0f} s"
    )


def aligned(rows: Sequence[Sequence[str]], left: int) -> str:
    """A table whose first `left` columns are flush left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = ([c.ljust(w) if at < left else c.rjust(w) for at, (c, w) in enumerate(zip(row, widths))] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in cells)


def _pieces_text(sizes: list[int]) -> str:
    if len(sizes) <= 4:
        return "/".join(map(str, sizes))
    return f"{len(sizes)} of {min(sizes)}" + f"-{max(sizes)}" * (max(sizes) > min(sizes))


def cut_text(layout: Layout) -> str:
    words = ["one holder"] * any(split.dim is None for split in layout.splits)
    for dim, extent in enumerate(layout.shape):
        splits = [split for split in layout.splits_on(dim) if split.parts > 1]
        # A flattened grid reads best as the rows and columns that it was.
        units = [split.period for split in splits[1:]] + [1]
        cuts = [_pieces_text([size // unit for size in split.sizes]) for split, unit in zip(splits, units)]
        if splits:
            words.append(f"dim {dim}: {' by '.join(cuts)}" + f" every {splits[0].period}" * (splits[0].period < extent))
    return ", ".join([*words, *[f"{layout.reduction} pending"] * bool(layout.partial)]) or "replicated"


def _lineage(name: str) -> list[str]:
    """A module's ancestors, and itself."""
    parts = name.split(".")
    return ["", *(".".join(parts[:count]) for count in range(1, len(parts) + 1))] if parts[0] else [name]


class Row(NamedTuple):
    """A module with its children, in both passes. Each figure is the largest among the ranks that were played."""

    name: str  # as in `named_modules`
    layout: Layout | None  # of its largest output; None for a plain tensor
    activation_bytes: int  # that its forward pass leaves for the backward pass
    bytes: int  # sent
    messages: int
    is_deferred: bool = False  # whether the output waits to be computed in the cut of what it meets

    @property
    def imbalance(self) -> float:
        """The largest piece of the output over the mean piece."""
        splits = self.layout.splits if self.layout else ()
        return math.prod(max(split.sizes) * split.parts / split.period for split in splits)

    @property
    def cells(self) -> tuple[str, ...]:
        output = "", "" if self.name.startswith(".") else "plain", ""
        if self.layout:
            cut = "takes the cut that it meets" if self.is_deferred else cut_text(self.layout)
            output = "x".join(map(str, self.layout.shape)), cut, f"{self.imbalance:.2f}"
        return *output, size_text(self.activation_bytes), size_text(self.bytes), f"{self.messages:,}"


def _within(name: str, outer: str) -> bool:
    return name == outer or (not name.startswith(".") and (not outer or name.startswith(outer + ".")))


def gather_text(module: str, gather: Gather, count: int = 1) -> str:
    times, inside = f", {count} times" * (count > 1), f"in {module.lstrip('.')}, " * bool(module)
    return (
        f"{gather.op} {gather.reason}: {size_text(gather.nbytes)} ({gather.layout}){times},\n"
        f"    {inside}at {gather.where.place}: {gather.where.source}"
    )


def gathers_text(gathers: Sequence[tuple[str, Gather]]) -> str:
    """One entry for each op and line."""
    counts = Counter((gather.op, gather.where[1:]) for _, gather in gathers)
    first: dict[object, tuple[str, Gather]] = {}
    for module, gather in gathers:
        first.setdefault((gather.op, gather.where[1:]), (module, gather))
    entries = (f"  {gather_text(*first[key], count)}" for key, count in counts.items())
    return "\n".join(["Gathered:", *entries]) if gathers else "Nothing is gathered."


@dataclass(repr=False)
class Explanation:
    """One training step. `ranks` has the figures of each rank that was played; the others are the largest of those."""

    name: str
    mesh: dict[str, int]
    hardware: Hardware
    ranks: dict[int, Play]
    notes: list[str] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return max(play.bytes for play in self.ranks.values())

    @property
    def messages(self) -> int:
        return max(play.messages for play in self.ranks.values())

    @property
    def peak_bytes(self) -> int:
        return self.fullest.peak_bytes

    @property
    def seconds(self) -> float:
        """A prediction, for `hardware`."""
        return self.slowest.seconds

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.hardware.memory

    @property
    def fullest(self) -> Play:
        return max(self.ranks.values(), key=lambda play: play.peak_bytes)

    @property
    def slowest(self) -> Play:
        return max(self.ranks.values(), key=lambda play: play.seconds)

    @property
    def gathers(self) -> list[Gather]:
        return [gather for _, gather in self.fullest.gathers]

    @cached_property
    def modules(self) -> dict[str, Row]:
        """Those that ran, each followed by its children. Names that begin with a dot are other parts of the step."""
        plays = self.ranks.values()
        called = list(dict.fromkeys(name for play in plays for name in play.accounts if not name.startswith(".")))
        first: dict[str, int] = {}
        for at, name in enumerate(called):
            for outer in _lineage(name):
                first.setdefault(outer, at)
        names = [BEFORE, *sorted(called, key=lambda name: [first[outer] for outer in _lineage(name)])]
        totals: list[dict[str, list[int]]] = [{} for _ in plays]
        for play, total in zip(plays, totals, strict=True):
            for name, own in play.accounts.items():
                for outer in _lineage(name):
                    sums = total.get(outer, [0, 0, 0])
                    total[outer] = [sums[0] + own.kept, sums[1] + own.bytes, sums[2] + own.messages]
        rows = {}
        for name in (*names, LOSS, GRADIENTS, UPDATE):
            output = next((play.accounts[name].output for play in plays if name in play.accounts), None)
            kept, sent, messages = map(max, zip(*(total.get(name, [0, 0, 0]) for total in totals), strict=True))
            if kept or messages or not name.startswith("."):
                rows[name] = Row(
                    name, output.layout if output else None, kept, sent, messages, bool(output and output.deferred)
                )
        return rows

    def label(self, name: str) -> str:
        return f"({name[1:]})" if name.startswith(".") else name or self.name

    def depth(self, name: str) -> int:
        parts = name.split(".")
        return 0 if not parts[0] else sum(".".join(parts[:n]) in self.modules for n in range(len(parts)))

    def _lines(self) -> list[tuple[str, ...]]:
        """Numbered siblings that look alike, with all their children, take the lines of the first."""
        rows, lines = list(self.modules.values()), []
        likeness = {
            row.name: [(other.name[len(row.name) :], other.cells) for other in rows if _within(other.name, row.name)]
            for row in rows
            if row.name.rpartition(".")[2].isdigit()
        }
        hidden: list[str] = []
        for row in rows:
            if any(_within(row.name, name) for name in hidden):
                continue
            label = self.label(row.name)
            if len(likeness.get(row.name, ())) > 1:
                parent, dot, number = row.name.rpartition(".")
                last = int(number)
                while likeness.get(following := f"{parent}{dot}{last + 1}") == likeness[row.name]:
                    hidden.append(following)
                    last += 1
                label += f" to {last}, each" * (last > int(number))
            lines.append(("  " * self.depth(row.name) + label, *row.cells))
        return lines

    @property
    def title(self) -> str:
        count, axes = math.prod(self.mesh.values()), " x ".join(f"{size} {name}" for name, size in self.mesh.items())
        return f"One step of {self.name} on {count:,} rank{'s' * (count > 1)}" + f" ({axes})" * (len(self.mesh) > 1)

    @property
    def summary(self) -> list[str]:
        full, slow, hardware = self.fullest, self.slowest, self.hardware
        waiting = slow.waiting_seconds / slow.seconds if slow.seconds else 0
        lines = [
            f"Memory: {size_text(full.peak_bytes)} at the peak on rank {full.rank}, of which "
            f"{size_text(full.resting_bytes)} are weights, optimizer state and inputs."
            + f" That does not fit in {size_text(hardware.memory)}."
            * (not self.fits),
            f"Sent: up to {self.bytes:,} bytes in {self.messages:,} messages a rank.",
            f"Predicted: {time_text(slow.seconds)} a step, {waiting:.0%}"
            f" of it waiting, at {hardware.flops / 1e12:.3g} TFLOP/s with links of {size_text(hardware.bandwidth)}/s "
            f"and {hardware.latency * 1e6:.4g} us.",
        ]
        if len(self.ranks) < math.prod(self.mesh.values()):
            lines.append(
                f"Figures are the largest of rank{'s' * (len(self.ranks) > 1)} {', '.join(map(str, self.ranks))}."
            )
        if full.uncounted:
            lines.append(f"Not counted, since what they send depends on the data: {', '.join(full.uncounted)}.")
        if full.guesses:
            lines.append(f"Values were made up for {', '.join(full.guesses)}. Real ones may take another branch.")
        return [*lines, *self.notes]

    def write_page(self, path: str | os.PathLike[str]) -> None:
        """One HTML file, which needs no other."""
        from .page import page_of  # which imports this file

        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(page_of(self), encoding="utf-8", errors="replace")

    def __str__(self) -> str:
        inputs = [f"Input {'x'.join(map(str, layout.shape))}, {cut_text(layout)}" for layout in self.fullest.inputs]
        table = aligned([HEAD, *self._lines()], left=3)
        return "\n".join([self.title, *inputs, "", table, "", *self.summary, gathers_text(self.fullest.gathers)])

    def __repr__(self) -> str:
        return f"<{self.title}: {size_text(self.peak_bytes)} held, {size_text(self.bytes)} sent>"
