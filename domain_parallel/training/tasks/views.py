"""The report's views of the first test example, and of how it is cut. Ranks exchange only the points that are drawn."""

import math
from functools import partial

import numpy as np

from ...data.grid.examples import Block, Examples
from ...data.points.samples import Clouds
from ...data.slabs import Slabs
from ...runtime import job
from ..report import pictures
from .base import Section
from .spectra import spectra

MOST_LISTED = 64  # ranks in the table of the decomposition
MOST_DRAWN = 20_000  # points of a cloud


def grid_views(
    block: Block, prediction: np.ndarray, size: int, test: Examples, slabs: Slabs, ensemble: bool
) -> list[Section]:
    """Return the fields and their spectra, from this rank's slab of the first test batch, of `size` examples."""
    shown = np.stack([block.input[:, 0], (block.target + block.offset)[:, 0], prediction[:, 0]])
    first = shown[:, 0] if 0 in range(size)[slabs.rows(size)] else None
    preview = pictures.thumbnails(first, slabs.region(test.grid), test.grid)
    sections = [Section("Fields", draw=partial(pictures.draw_fields, preview, test, slabs.cuts(test.grid), ensemble))]
    if found := spectra(shown[1:], size, slabs, test):
        caption = (
            f"Of the first channel of the first test batch{', for its first member' if ensemble else ''}. Axes that "
            "are not periodic have a Hann window, and missing values count as the mean."
        )
        sections.append(Section("Spectra", caption, partial(pictures.draw_spectra, found, test.targets[0])))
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


def point_views(
    first: np.ndarray | None, owners: np.ndarray, pieces: int, test: Clouds, partitioned: bool
) -> tuple[Section, Section]:
    """Return the values and the decomposition of the first test sample.

    `first` has this rank's rows of an input, the truth, the prediction and the positions, if its replica computed them.
    `owners` has the piece that each row is computed in.
    """
    cloud, schema, own = test.samples[0], test.schema, None
    if first is not None:
        # A stride would beat against the rows of a structured mesh.
        kept = np.random.default_rng(job.rank()).random(len(owners)) < MOST_DRAWN / cloud.points
        own = np.concatenate([owners[None, kept], first[:, kept]]), np.bincount(owners, minlength=pieces)
    shares = list(filter(None, job.collect(own)))
    drawn, counts = np.concatenate([values for values, _ in shares], 1), np.sum([n for _, n in shares], 0)
    given, target = next(iter(schema.inputs), None), next(iter(schema.targets))
    shown = f"{drawn.shape[1]:,} of its " if drawn.shape[1] < cloud.points else ""
    title = f"test sample {cloud.name}, {shown}{cloud.points:,} points"
    if max(cloud.examples.in_channels - schema.dims, cloud.examples.out_channels) > 1:
        title += ", first channel"
    caption = (
        "The first test sample is cut evenly along a space-filling curve, so that neighbours share a rank."
        if partitioned
        else "The first test sample is cut in the order of its file, since this model needs no neighbours."
    )
    table = [["rank of the domain", "points"], *([str(i), f"{n:,}"] for i, n in enumerate(counts[:MOST_LISTED]))]
    return (
        Section("Points", draw=partial(pictures.draw_points, drawn[4:], drawn[1:4], given, target, title)),
        Section("Decomposition", caption, partial(pictures.draw_partition, drawn[4:], drawn[0]), table),
    )
