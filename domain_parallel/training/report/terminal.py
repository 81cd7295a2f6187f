"""What a run prints."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from ...errors import printable
from ...layout.cut import sizes_in_words
from ...tools.text import Cells, table_text
from ..tasks.base import Results, Row

LONGEST_SILENCE = 30  # seconds between the progress lines of a log

Show = Callable[[int, float | None], None]


class Terminal:
    def __init__(self, silent: bool) -> None:
        self.console = Console(quiet=silent, highlight=False)

    def rows(self, rows: Sequence[Row]) -> None:
        for label, text in rows:
            # Paths and names are neither markup nor to be broken across lines.
            self.console.print(Text.assemble((f"{label:<13}", "bold"), printable(text)), soft_wrap=True)

    def table(self, cells: Cells) -> None:
        self.rows([("", line) for line in table_text([list(map(printable, row)) for row in cells]).splitlines()])

    def results(self, results: Results) -> None:
        self.rows(results.rows)
        for section in results.sections:
            if section.printed:
                self.table(section.table)

    def announce(self, folder: Path, first: int, last: int, scheduled: int) -> None:
        rows = [("run folder", str(folder))]
        if first >= last:
            more = "; a larger train.steps continues it" if first < scheduled else ""
            rows.append(("finished", f"already, at step {first:,} of {scheduled:,}{more}"))
        elif first:
            rows.append(("resuming", f"after step {first:,}"))
        self.rows(rows)

    @contextmanager
    def progress(self, first: int, steps: int, label: str = "training", unit: str = "step") -> Iterator[Show]:
        """Yield a function to call with each step and its loss: a bar on a terminal, and plain lines in a log."""
        bar = Progress(
            TextColumn(f"[bold]{label:<12}"),
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self.console,
            refresh_per_second=2,
            disable=self.console.quiet or not self.console.is_interactive,
        )
        task = bar.add_task("", total=steps, completed=first)
        recent: deque[float] = deque(maxlen=20)
        start = printed = time.monotonic()
        before, tenth = first, math.ceil(steps / 10)

        def show(step: int, loss: float | None) -> None:
            nonlocal printed, before
            if loss is not None:
                recent.append(loss)
            description, now = f"loss {np.mean(recent):.3g}" if recent else "", time.monotonic()
            if not bar.disable:
                bar.update(task, completed=step, description=description)
            elif step == steps or step // tenth > before // tenth or now - printed > LONGEST_SILENCE:
                printed, left = now, duration((now - start) * (steps - step) / (step - first))
                self.rows([(label, "  ".join(filter(None, [f"{unit} {step}/{steps}", description, f"{left} left"])))])
            before = step

        with bar:
            self.console.show_cursor()  # a rank that is ended at once could not bring it back
            yield show


def describe_cut(bounds: Sequence[int]) -> str:
    sizes = sizes_in_words(np.diff(bounds).tolist()).replace("/", "+")
    return f"({sizes})" if len(bounds) > 2 else sizes


def duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
