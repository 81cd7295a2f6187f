"""The report's views of the first test example, and of how it is cut. Ranks exchange only the points that are drawn."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...data.grid.examples import Block, Examples, channels, labels, with_channels
from ...data.grid.fields import Field, single_levels
from ...data.grid.forcings import degrees_on_grid
from ...data.io.dates import interval, step_text, text_of
from ...data.slabs import Slabs
from ...runtime import job
from ..report import pictures
from .base import Section
from .channels import for_channels
from .spectra import spectra

MOST_LISTED = 64  # ranks in the table of the decomposition
USUAL_MAPS = 4  # fields


def shown_channels(names: Sequence[str], test: Examples) -> list[int]:
    """Return the channels that `report.channels` names, or else the first of each field."""
    if not names:
        return [own.start for _, own in with_channels(test.targets)][:USUAL_MAPS]
    places = for_channels("report.channels", {name: i for i, name in enumerate(names)}, test.targets, -1)
    return sorted((channel for channel, place in enumerate(places) if place >= 0), key=places.__getitem__)


class Maps:
    """Collects the maps of one test example, for some channels and lead times. All ranks make the same calls."""

    def __init__(
        self, test: Examples, index: int, slabs: Slabs, shown: Sequence[int], leads: Sequence[int], ensemble: bool
    ) -> None:
        self.test, self.slabs, self.shown, self.ensemble = test, slabs, shown, ensemble
        self.leads = {min(lead, test.steps) - 1 for lead in leads or (1, test.steps)}
        self.sample, self.time = test.place(index)
        self.previews: dict[int, np.ndarray] = {}
        self.spectra: list[Section] = []

    def add(self, lead: int, block: Block, prediction: np.ndarray, size: int) -> None:
        """Take this rank's slab of a step of the first batch, which has `size` examples."""
        truth, test = block.target + block.offset, self.test
        if lead in self.leads:
            given = [channel if channel < channels(test.state) else 0 for channel in self.shown]
            layers = np.stack([block.input[:1, given], truth[:1, self.shown], prediction[:1, self.shown]], 2)
            layers = layers.reshape(len(layers), 3 * len(given), *truth.shape[2:])  # a rank's slab may be empty
            self.previews[lead] = self._gathered(layers, 3 * len(given), size)
        channel = self.shown[0]
        if not lead and (
            found := spectra(np.stack([truth[:, channel], prediction[:, channel]]), size, self.slabs, test)
        ):
            caption = (
                f"Of {labels(test.targets)[channel]} in the first test batch"
                f"{', for its first member' if self.ensemble else ''}. "
                "Axes that are not periodic have a Hann window, and missing values count as the mean."
            )
            self.spectra.append(
                Section("Spectra", caption, partial(pictures.draw_spectra, found, self._field(channel)))
            )

    def _gathered(self, layers: Sequence[np.ndarray] | np.ndarray, count: int, size: int) -> np.ndarray:
        first = layers[0] if 0 in range(size)[self.slabs.rows(size)] else None
        return pictures.thumbnails(first, self.slabs.region(self.test.grid), self.test.grid, count)

    def _field(self, channel: int) -> Field:
        return next(field for field, own in with_channels(self.test.targets) if channel < own.stop)

    def _plane(self) -> pictures.Plane:
        """Use the axes' own coordinates, or else each point's latitude and longitude, or else indices."""
        first, grid = self.test.targets[0], self.test.grid
        own = [first.array.coordinate(axis) for axis in first.where("x")]
        degrees = [found for kind in ("latitude", "longitude") if (found := degrees_on_grid(first, kind))]
        if len(degrees) == 2 and len(grid) < 3 and not all(own):
            region = self.slabs.region(grid)
            shape = [part.stop - part.start for part in region]
            with job.together():
                layers = np.stack([array.read(region) if all(shape) else np.empty(shape) for array in degrees])
            if np.isfinite(places := self._gathered([layers], 2, 1)).all():
                return pictures.Plane(list(places), ["latitude", "longitude"], False)
        values, names = [], []
        for axis, coordinate, shown in zip(first.where("x")[:2], own, pictures.shown_points(grid)):
            steps = np.diff(coordinate.values.astype(float)) if coordinate and coordinate.is_numeric else np.zeros(1)
            coordinate = coordinate if (steps > 0).all() or (steps < 0).all() else None
            values.append(coordinate.values[shown] if coordinate else shown)
            names.append(f"{first.dims[axis]} [{coordinate.units if coordinate else 'index'}]".removesuffix(" []"))
        return pictures.Plane(values, names, is_image=not (own[0] or first.array.dims))

    def _when(self, lead: int) -> str:
        time, first = self.test.targets[0].time, self.test.targets[0]
        notes = [f"sample {self.sample}"] if first.size("n") > 1 else []
        if "t" in first.axes:
            when = text_of(time, time.values[self.time + lead]) if time else f"frame {self.time + lead}"
            notes.append(f"time {when}" if time and not time.is_dated else when)
        if self.test.history:
            step = interval(time)
            notes.append(f"{step_text(time, step * (lead + 1)) if time and step else f'{lead + 1} frame(s)'} ahead")
        for axis, n in zip(first.where("x")[2:], self.test.grid[2:]):
            if (found := first.array.coordinate(axis)) and found.is_numeric:
                notes.append(f"at {first.dims[axis]} = {found.values[n // 2]:g} {found.units}".rstrip())
            else:
                notes.append(f"slice {n // 2} of the last axis")
        return ", ".join(notes)

    def _title(self, channel: int) -> str:
        """Name a channel with its level and its units."""
        field, own = next((field, own) for field, own in with_channels(self.test.targets) if channel < own.stop)
        name, levels = field.labels[channel - own.start], list(single_levels(field).values())
        if len(axes := field.where("c")) == 1 and (found := field.array.coordinate(axes[0])) and found.is_numeric:
            name, levels = field.name, [replace(found, values=found.values[channel - own.start :])]
        level = f" at {levels[0].values[0]:g} {levels[0].units}".rstrip() if levels else ""
        return f"{name}{level} [{field.array.units}]".removesuffix(" []")

    def sections(self) -> list[Section]:
        plane, names, sections = self._plane(), labels(self.test.targets), []
        for number, channel in enumerate(self.shown):
            rows = {self._when(lead): own[3 * number : 3 * number + 3] for lead, own in sorted(self.previews.items())}
            given = None if channel < channels(self.test.state) else self.test.input_labels[0]
            draw = partial(pictures.draw_fields, rows, plane, self._title(channel), given, self.ensemble)
            sections.append(Section("Fields" if len(self.shown) == 1 else f"Fields: {names[channel]}", draw=draw))
        return sections


def grid_decomposition(test: Examples, slabs: Slabs, batch_size: int) -> Section:
    first = test.targets[0]
    names = [first.dims[axis] for axis in first.where("x")]
    pieces = job.collect((slabs.rows(batch_size), *slabs.region(test.grid)))
    table = [["rank", f"of a batch of {batch_size}", *names, "points of an example"]]
    for rank, piece in enumerate(pieces[:MOST_LISTED]):
        spans = [f"{part.start} to {part.stop - 1}" if part.stop > part.start else "none" for part in piece]
        table.append([str(rank), *spans, f"{math.prod(part.stop - part.start for part in piece[1:]):,}"])
    caption = "The indices of the test grid that each rank holds."
    if len(pieces) > MOST_LISTED:
        caption += f" The first {MOST_LISTED} of {len(pieces):,} ranks are listed."
    regions = [piece[1:] for piece in pieces]
    return Section("Decomposition", caption, partial(pictures.draw_regions, regions, names, test.grid), table)
