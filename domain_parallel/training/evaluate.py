"""One rank's part in `evaluate`: a trained run's scores by channel and lead time, as a file."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from ..data.grid.examples import Examples
from ..data.grid.fields import levels_of, single_levels
from ..data.io.arrays import Attributes
from ..data.io.output import Output
from ..data.io.tables import as_csv
from ..data.io.writers import LABELLED, WRITERS, NewArray, write_vector
from ..data.outline import plain_attrs, plain_values
from ..errors import UserError
from ..runtime import job
from .predict import open_run
from .report import page
from .report.terminal import Terminal
from .tasks.base import Results
from .tf32 import tf32

MEANINGS = {
    "rmse": "root mean square error",
    "bias": "mean of the prediction less the truth",
    "mae": "mean absolute error",
    "acc": "anomaly correlation coefficient",
    "crps": "continuous ranked probability score, fair",
    "spread": "root of the members' mean variance",
    "histogram": "share of the points with so many members below the truth",
}


def run(words: Sequence[str]) -> None:
    config, task, model, facts, origin = open_run(words, "evaluate")
    paths = {
        key: Path(name).expanduser() for key in ("output", "page", "table") if (name := getattr(config.predict, key))
    }
    if "output" in paths and paths["output"].suffix.lower() not in LABELLED:
        raise UserError(f"cannot tell a format from the name {paths['output']}. End it in .nc or .zarr.")
    if config.predict.steps > 1 and not task.history:
        raise UserError("steps is for a forecast, and this run predicts no later frames.")
    with ExitStack() as stack:
        outputs = {key: stack.enter_context(Output(path, [path])) for key, path in paths.items()}
        with torch.no_grad(), tf32(config.train.tf32):
            results = task.evaluate(model)
        usual = config.predict.climatology or "each point's mean over the scored frames"
        attrs = origin | ({"climatology": usual} if "acc" in results.scores else {})
        if "output" in outputs:
            outputs["output"].write_alone(lambda file: write_scores(file, results, task.test.example(0), attrs))
        if "page" in outputs:
            outputs["page"].write_alone(lambda file: file.write_bytes(page.page(config, facts, results, [])))
        if "table" in outputs:
            outputs["table"].write_alone(lambda file: file.write_bytes(as_csv(results.cases or {})))
    if results.leads and (reach := len(results.leads.values)) < config.predict.steps:
        job.warn(f"the frames to score reach only {reach:,} of the {config.predict.steps:,} steps.")
    if config.predict.climatology and "acc" not in results.scores:
        job.warn(f"climatology={config.predict.climatology} is not used: the ACC is for a grid.")
    if count := task.not_finite():
        job.warn(f"{count:,} predicted values are not finite, and so are the scores of their lead times.")
    terminal = Terminal(silent=job.rank() > 0)
    terminal.results(results)
    terminal.rows([(key, str(path)) for key, path in paths.items()])


def write_scores(path: Path, results: Results, examples: Examples, attrs: Attributes) -> None:
    """Write each score over (channel, lead_time), with a channel's variable, level and units as coordinates."""
    rows = []
    for field in examples.targets:
        levels = [field.array.coordinate(axis) for axis in field.where("c")] or list(single_levels(field).values())
        values = levels_of(levels[0]) if len(levels) == 1 and levels[0] and levels[0].is_numeric else None
        for number, label in enumerate(field.labels):
            rows.append((label, field.name, np.nan if values is None else float(values[number]), field.array.units))
    assert results.leads
    with WRITERS[path.suffix.lower()](path, attrs) as create:
        for name, column in zip(("channel", "variable", "level", "units"), zip(*rows)):
            write_vector(create, name, "channel", np.array(column), {})
        write_vector(
            create, "lead_time", "lead_time", plain_values(results.leads.values), plain_attrs(results.leads.attrs)
        )
        for name, scores in results.scores.items():
            scores = scores.swapaxes(0, 1)
            notes = {"long_name": MEANINGS[name.rpartition("_")[2]], "coordinates": "variable level units"}
            array = NewArray(name, dict(zip(("channel", "lead_time", "rank"), scores.shape)), scores.dtype, notes)
            create(array)((slice(None),) * scores.ndim, scores)
