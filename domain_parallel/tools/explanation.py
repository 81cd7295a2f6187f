"""The result of `explain`: its figures, its table and its page."""

from __future__ import annotations

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import Gather
from ..layout.cut import Layout
from ..runtime.desync import ranks_text
from .dry_run import BEFORE, GRADIENTS, LOSS, UPDATE, Play
from .hardware import Hardware
from .page import Part, drawings_of, render
from .text import cut_text, gathers_text, shape_text, size_text, table_text, time_text
from .wholes import Whole, wholes_text

HEAD = ("module", "output", "cut", "imbalance", "activations", "sent", "received", "messages", "launches")
MOST_DRAWINGS = 6


def _lineage(name: str) -> list[str]:
    """List a module's ancestors, and itself."""
    parts = name.split(".")
    return ["", *(".".join(parts[:count]) for count in range(1, len(parts) + 1))] if parts[0] else [name]


def _time_spent(play: Play) -> str:
    host = f"{time_text(play.host_seconds)} for {play.launches:,} launches"
    waiting = time_text(play.waiting_seconds)
    if play.device == "cpu":
        return f"Of that, Python takes {host}, and waiting for messages {waiting}."
    device = f"{time_text(play.device_seconds)}, {waiting} of it waiting for messages"
    return f"The host takes {host}, and the device {device}."


def _assumed(hardware: Hardware, device: str) -> str:
    network, node = (
        f"{size_text(bandwidth)}/s and {latency * 1e6:.4g} us"
        for bandwidth, latency in (
            (hardware.bandwidth, hardware.latency),
            (hardware.node_bandwidth, hardware.node_latency),
        )
    )
    links = f"{node} within a node of {size}, {network} between" if (size := hardware.node_size) > 1 else network
    kind = "CPUs" if device == "cpu" else "GPUs"
    return f"That is for {kind} of {hardware.flops / 1e12:.3g} TFLOP/s, with links of {links}."


class Row(NamedTuple):
    """A module with its children, in both passes. Each figure is the largest among the ranks that were played."""

    name: str  # as in `named_modules`
    layout: Layout | None  # of its largest output; None for a plain tensor
    activation_bytes: int  # that its forward pass leaves for the backward pass
    bytes: int  # sent
    messages: int
    is_deferred: bool = False  # whether the output waits to be computed in the cut of what it meets
    received: int = 0  # bytes
    launches: int = 0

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
            output = shape_text(self.layout), cut, f"{self.imbalance:.2f}"
        sizes = map(size_text, (self.activation_bytes, self.bytes, self.received))
        return *output, *sizes, f"{self.messages:,}", f"{self.launches:,}"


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
    def received(self) -> int:
        return max(play.received for play in self.ranks.values())

    @property
    def network_bytes(self) -> int:
        """What passes through a rank's link to other nodes, with what collectives pass on."""
        return max(play.network_bytes for play in self.ranks.values())

    @property
    def launches(self) -> int:
        return max(play.launches for play in self.ranks.values())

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

    @property
    def wholes(self) -> list[Whole]:
        """The tensors as large as the domain that every rank holds whole, each with its name, shape and bytes."""
        return self.fullest.wholes

    @cached_property
    def modules(self) -> dict[str, Row]:
        """Those that ran, each followed by its children. Names that begin with a dot are other parts of the step."""
        plays = self.ranks.values()
        called = list(dict.fromkeys(name for play in plays for name in play.accounts if not name.startswith(".")))
        order = {name: at for at, name in enumerate(dict.fromkeys(itertools.chain(*map(_lineage, called))))}
        called.sort(key=lambda name: [order[outer] for outer in _lineage(name)])
        totals = defaultdict[str, np.ndarray](lambda: np.zeros((len(plays), 5), int))  # a row for each rank
        for at, play in enumerate(plays):
            for name, own in play.accounts.items():
                for outer in _lineage(name):
                    totals[outer][at] += own.kept, *own.counts
        rows = {}
        for name in (BEFORE, *called, LOSS, GRADIENTS, UPDATE):
            output = next((play.accounts[name].output for play in plays if name in play.accounts), None)
            kept, sent, messages, received, launches = totals[name].max(0).tolist()
            if kept or messages or received or launches or not name.startswith("."):
                layout, is_deferred = (output.layout, output.deferred) if output else (None, False)
                rows[name] = Row(name, layout, kept, sent, messages, is_deferred, received, launches)
        return rows

    def label(self, name: str) -> str:
        return f"({name[1:]})" if name.startswith(".") else name or self.name

    def _line(self, row: Row, suffix: str = "") -> tuple[str, ...]:
        depth = sum(outer in self.modules for outer in _lineage(row.name)[:-1])
        return "  " * depth + self.label(row.name) + suffix, *row.cells

    def _lines(self) -> list[tuple[str, ...]]:
        """List the table's lines. Numbered siblings that look alike, with their children, take those of the first."""
        looks = defaultdict(list)
        for row in self.modules.values():
            for outer in _lineage(row.name):
                looks[outer].append((row.name.removeprefix(outer), row.cells))
        lines, hidden = [], set[str]()
        for name, row in self.modules.items():
            if not hidden.isdisjoint(_lineage(name)):
                continue
            (parent, dot, number), suffix = name.rpartition("."), ""
            if number.isdecimal() and len(looks[name]) > 1:
                for following in itertools.count(int(number) + 1):
                    if looks[sibling := f"{parent}{dot}{following}"] != looks[name]:
                        break
                    hidden.add(sibling)
                    suffix = f" to {following}, each"
            lines.append(self._line(row, suffix))
        return lines

    @property
    def title(self) -> str:
        count, axes = math.prod(self.mesh.values()), " x ".join(f"{size} {name}" for name, size in self.mesh.items())
        title = f"One step of {self.name} on {count:,} {'ranks' if count > 1 else 'rank'}"
        return f"{title} ({axes})" if len(self.mesh) > 1 else title

    @property
    def summary(self) -> list[str]:
        full, slow, hardware = self.fullest, self.slowest, self.hardware
        excess = "" if self.fits else f" That does not fit in {size_text(hardware.memory)}."
        lines = [
            f"Memory: {size_text(full.peak_bytes)} at the peak on rank {full.rank}, of which "
            f"{size_text(full.resting_bytes)} are weights, optimizer state and inputs.{excess}",
            f"Sent: up to {self.bytes:,} bytes in {self.messages:,} messages a rank.",
            f"Received: up to {self.received:,} bytes. {size_text(self.network_bytes)} pass a rank's network link.",
            f"Predicted: {time_text(slow.seconds)} a step. {_time_spent(slow)}",
            _assumed(hardware, slow.device),
        ]
        if len(self.ranks) < math.prod(self.mesh.values()):
            lines.append(f"Figures are the largest of {ranks_text(list(self.ranks))}.")
        if full.uncounted:
            lines.append(f"Not counted, since what they send depends on the data: {', '.join(full.uncounted)}.")
        if full.guesses:
            lines.append(f"Values were made up for {', '.join(full.guesses)}. Real ones may take another branch.")
        return [*lines, *self.notes]

    def _parts(self) -> Iterator[Part]:
        full, rows = self.fullest, self.modules.values()
        layouts = [("input", layout) for layout in full.inputs]
        layouts += [(self.label(r.name), r.layout) for r in rows if r.name and r.layout and not r.is_deferred]
        drawings = list(itertools.islice(drawings_of(layouts), MOST_DRAWINGS))
        legend = "A rectangle is the piece of one rank. The darkest are the largest."
        yield Part("Cuts", legend if drawings else "Nothing is cut.", drawings=drawings)
        gathers = [
            (g.op, module.lstrip(".") or self.name, g.where.place, g.where.source, size_text(g.nbytes))
            for module, g in full.gathers
        ]
        if gathers:
            yield Part("Gathers", table=[("op", "module", "line", "code", "size"), *gathers], left=4, is_warning=True)
        else:
            yield Part("Gathers", "Nothing is gathered.")
        if wholes := [(w.name, "x".join(map(str, w.shape)), size_text(w.nbytes)) for w in self.wholes]:
            yield Part("Whole on every rank", table=[("tensor", "shape", "size"), *wholes], left=2, is_warning=True)
        ranks = [(str(p.rank), size_text(p.peak_bytes), *(f"{n:,}" for n in p.counts)) for p in self.ranks.values()]
        head = "rank", "peak memory", "bytes sent", "messages", "bytes received", "launches"
        yield Part("Ranks", table=[head, *ranks])
        if ops := [(op, size_text(nbytes)) for op, nbytes in full.by_op.most_common()]:
            yield Part(f"What rank {full.rank} sends", table=[("op", "sent"), *ops], left=1)
        caption = "Each with its children, in both passes, on the rank that has most."
        yield Part("Modules", caption, [HEAD, *map(self._line, rows)], left=3)

    def write_page(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML file, which needs no other."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(render(self.title, list(self._parts()), self.summary))

    def __str__(self) -> str:
        inputs = [f"Input {shape_text(layout)}, {cut_text(layout)}" for layout in self.fullest.inputs]
        table = table_text([HEAD, *self._lines()], left=3)
        notes = [*self.summary, *wholes_text(self.wholes, self.fullest.auto_cuts), gathers_text(self.fullest.gathers)]
        return "\n".join([self.title, *inputs, "", table, "", *notes])

    def __repr__(self) -> str:
        return f"<{self.title}: {size_text(self.peak_bytes)} held, {size_text(self.bytes)} sent>"
