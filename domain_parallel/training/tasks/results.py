"""A grid task's scores, as the summary, the terminal and the report give them."""

import math
from functools import partial
from typing import Any

import numpy as np

from ...data.grid.examples import Examples, with_channels
from ...data.grid.variables import lead_times
from ...data.slabs import Slabs
from ...runtime import job
from ..report import pictures
from .base import Results, Row, Section
from .scores import ScoreSums

MOST_LISTED = 64  # ranks in the table of the decomposition


def results_of(scores: ScoreSums, test: Examples, slabs: Slabs, members: int | None, batch_size: int) -> Results:
    units = {field.array.units for field in test.targets}
    unit = units.pop() if len(units) == 1 else ""
    baseline = "persistence" if test.history else "the coarse field" if test.refines else "the training mean"
    curves = {"RMSE": np.sqrt(scores.mean("error")), f"RMSE of {baseline}": np.sqrt(scores.mean("baseline"))}
    names = ["test_rmse", "persistence_rmse" if test.history else "baseline_rmse"]
    if members:
        curves |= {"CRPS": scores.mean("crps"), f"CRPS of {baseline}": scores.mean("baseline_absolute")}
        curves |= {"spread": np.sqrt(scores.mean("variance"))}
        names += ["test_crps", names[1].replace("rmse", "crps"), "test_spread"]
    summary: dict[str, Any] = {"test_relative_l2": scores.relative_l2}
    summary |= {name: float(values[0]) for name, values in zip(names, curves.values())}

    def shown(name: str) -> str:
        return f"{summary[name]:.4g} {unit}".rstrip()

    rows: list[Row] = [("test RMSE", f"{shown('test_rmse')} ({baseline}: {shown(names[1])})")]
    if members:
        rows.append(("test CRPS", f"{shown('test_crps')} ({baseline}: {shown(names[3])})"))
        scored = f"{scores.examples:,} of {len(test):,} test examples"
        rows.append(("spread", f"{shown('test_spread')}, of {members} member(s) for {scored}"))
    relative = scores.relative_l2
    rows.append(("relative L2", "undefined: the truth is zero" if relative is None else f"{relative:.4g}"))

    fields = partial(pictures.draw_fields, scores.preview, test, slabs.cuts(test.grid), bool(members))
    sections = [Section("Fields", draw=fields), errors(scores, test, baseline, members)]
    if test.history:
        label, leads = lead_axis(test.ahead(len(curves["RMSE"])))
        for name, values in zip(names, curves.values()):
            summary[f"{name}_by_lead"] = [value if math.isfinite(value) else None for value in values.tolist()]
        table = [[label, *curves]]
        table += [[f"{lead:g}", *map("{:.4g}".format, values)] for lead, *values in zip(leads, *curves.values())]
        caption = "The model is fed its own predictions. Each lead time covers the test examples that reach so far."
        draw = partial(pictures.draw_curves, leads, curves, label, unit)
        sections.append(Section("Error by lead time", caption, draw, table, printed=len(table) > 2))
    if scores.spectra:
        caption = (
            f"Of the first channel of the first test batch{', for its first member' * bool(members)}. Axes that are "
            "not periodic have a Hann window, and missing values count as the mean."
        )
        sections.append(Section("Spectra", caption, partial(pictures.draw_spectra, scores.spectra, test.targets[0])))
    return Results(summary, rows, [*sections, decomposition(test, slabs, batch_size)])


def lead_axis(examples: Examples) -> tuple[str, np.ndarray]:
    leads = lead_times(examples)
    if leads.units.startswith("second") and not (leads.values % 3600).any():
        return "lead time [hours]", leads.values // 3600
    return f"lead time [{leads.units}]" if leads.units else "lead time", leads.values


def errors(scores: ScoreSums, test: Examples, baseline: str, members: int | None) -> Section:
    table = [["field", "units", "RMSE", f"RMSE of {baseline}", "CRPS" if members else "mean absolute error"]]
    for field, channels in with_channels(test.targets):
        error, reference, crps = (scores.mean(name, channels)[0] for name in ("error", "baseline", "crps"))
        table.append([field.name, field.array.units, *map("{:.4g}".format, [error**0.5, reference**0.5, crps])])
    notes = [f"Over {scores.examples:,} test examples"] + ["one step ahead"] * bool(test.history)
    notes += ["weighted by area"] * (test.area is not None) + ["with the RMSE of the ensemble's mean"] * bool(members)
    return Section("Errors", ", ".join(notes) + ".", table=table)


def decomposition(test: Examples, slabs: Slabs, batch_size: int) -> Section:
    first = test.targets[0]
    names = [first.dims[axis] for axis in first.where("x")]
    pieces = job.collect((slabs.rows(batch_size), *slabs.region(test.grid)))
    table = [["rank", f"of a batch of {batch_size}", *names, "points of an example"]]
    for rank, piece in enumerate(pieces[:MOST_LISTED]):
        spans = [f"{part.start} to {part.stop - 1}" if part.stop > part.start else "none" for part in piece]
        table.append([str(rank), *spans, f"{math.prod(part.stop - part.start for part in piece[1:]):,}"])
    caption = "The indices of the test grid that each rank holds."
    caption += f" The first {MOST_LISTED} of {len(pieces):,} ranks are listed." * (len(pieces) > MOST_LISTED)
    regions = [piece[1:] for piece in pieces]
    return Section("Decomposition", caption, partial(pictures.draw_regions, regions, names, test.grid), table)
