"""What a run prints."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import numpy as np
from omegaconf import DictConfig
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from ..data.examples import Examples
from ..data.slabs import Slabs
from .evaluation import Scores
from .folder import WEIGHTS

LONGEST_SILENCE = 30  # seconds between the progress lines of a log


class Terminal:
    def __init__(self, silent: bool) -> None:
        self.console = Console(quiet=silent, highlight=False)

    def _rows(self, rows: Sequence[tuple[str, str]]) -> None:
        for label, text in rows:
            # Paths and names are neither markup nor to be broken across lines.
            self.console.print(Text.assemble((f"{label:<13}", "bold"), text), soft_wrap=True)

    def introduce(
        self, config: DictConfig, train: Examples, test: Examples, slabs: Slabs, parameters: int, missing: float
    ) -> None:
        """Shows how the data was understood, while there is still time to stop the run."""
        pieces = " x ".join(describe_cut(bounds) for bounds in slabs.cuts(train.grid))
        batch = f"; batch cut in {config.mesh.data}" if config.mesh.data > 1 else ""
        rows = [
            ("data", str(train.inputs[0].path)),
            ("inputs", ", ".join(map(str, train.inputs))),
            (
                "targets",
                f"the frame after every {train.history}" if train.history else ", ".join(map(str, train.targets)),
            ),
        ]
        if not train.inputs[0].array.dims and config.data.axes is None:
            rows.append(("", "(the file does not name its axes; if they mean something else, set data.axes)"))
        if missing:
            rows.append(("missing", f"{100 * missing:.3g}% of the values, left out of statistics, loss and scores"))
        rows += [
            ("examples", f"{len(train):,} to train on, {len(test):,} to test on"),
            ("model", f"{config.model.name}, {parameters:,} parameters"),
            ("ranks", f"{slabs.mesh.size()} on {slabs.mesh.device_type}; grid {pieces}{batch}"),
        ]
        self._rows(rows)

    def announce(self, folder: Path, first: int, last: int, scheduled: int) -> None:
        rows = [("run folder", str(folder))]
        if first >= last:
            more = "; a larger train.steps continues it" * (first < scheduled)
            rows.append(("finished", f"already, at step {first:,} of {scheduled:,}{more}"))
        elif first:
            rows.append(("resuming", f"after step {first:,}"))
        self._rows(rows)

    @contextmanager
    def progress(self, first: int, steps: int) -> Iterator[Callable[[int, float], None]]:
        """Yields a function to call with each step and its loss: a bar on a terminal, and plain lines in a log."""
        bar = Progress(
            TextColumn(f"[bold]{'training':<12}"),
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

        def show(step: int, loss: float) -> None:
            nonlocal printed
            recent.append(loss)
            description, now = f"loss {np.mean(recent):.3g}", time.monotonic()
            if not bar.disable:
                bar.update(task, completed=step, description=description)
            elif step == steps or step % math.ceil(steps / 10) == 0 or now - printed > LONGEST_SILENCE:
                printed, left = now, duration((now - start) * (steps - step) / (step - first))
                self._rows([("training", f"step {step}/{steps}  {description}  {left} left")])

        with bar:
            self.console.show_cursor()  # a rank that is ended at once could not bring it back
            yield show

    def conclude(self, scores: Scores, test: Examples, steps: int, seconds: float, picture: Path) -> None:
        units = {field.array.units for field in test.targets}
        unit = f" {units.pop()}".rstrip() if len(units) == 1 else ""
        baseline = "persistence" if test.history else "the training mean"
        relative = "undefined: the truth is zero" if scores.relative_l2 is None else f"{scores.relative_l2:.4g}"
        self._rows(
            [
                *[("trained", f"{steps:,} steps in {duration(seconds)}")] * (steps > 0),
                ("test RMSE", f"{scores.rmse:.4g}{unit} ({baseline}: {scores.baseline_rmse:.4g}{unit})"),
                ("relative L2", relative),
                ("weights", str(picture.with_name(WEIGHTS))),
                ("picture", str(picture)),
            ]
        )


def describe_cut(bounds: Sequence[int]) -> str:
    sizes = np.diff(bounds)
    if len(sizes) > 8:
        return f"({len(sizes)} pieces of up to {sizes.max()})"
    return f"({'+'.join(map(str, sizes))})" if len(sizes) > 1 else str(sizes[0])


def duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
