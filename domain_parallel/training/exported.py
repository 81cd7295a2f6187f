"""`load_model`: a trained run as a plain module, from data to data in their own units."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from omegaconf import OmegaConf
from torch import Tensor, nn

from ..data.grid.examples import Examples, channels, labels
from ..data.grid.fields import Field
from ..data.grid.forcings import computed_field
from ..data.grid.geometry import periodic_axes
from ..data.grid.selection import with_coordinate
from ..data.io.arrays import AxisValues, missing
from ..data.io.cells import edges_of_table
from ..data.io.dates import as_dates
from ..data.outline import outlined_examples
from ..data.points.cloud_loading import schema_of
from ..data.points.samples import Schema
from ..errors import UserError
from .config.arguments import read_arguments
from .config.compose import completed
from .config.request import with_trusted_model
from .config.schema import Config, Values, validated
from .model import build_model
from .predict import with_weights
from .tasks.channels import Wiring, bounds_of
from .tasks.diffusion import sample, velocity_of
from .tasks.point_models import build_point_model
from .trained import Trained, load_run


def load_model(run_dir: str | os.PathLike[str], *overrides: str) -> "TrainedModel":
    """Load a run's best or else its newest weights, on the CPU and in eval mode. It needs no process group.

    As for `predict`, a model of your own must be named again: `load_model(folder, "model._target_=my.Net")`.
    """
    trained = load_run(run_dir)
    stored = completed(cast(Values, OmegaConf.to_container(trained.config)))
    given = read_arguments(overrides).overrides
    for key in (key for key in given if not key.startswith("model.") and key != "task.sampler_steps"):
        raise UserError(f"load_model has no key '{key}'. Its keys are: model._target_, task.sampler_steps.")
    checked = with_trusted_model(stored, given)
    if "task.sampler_steps" in given:
        stored["task"]["sampler_steps"] = checked["task"]["sampler_steps"]
    with torch.random.fork_rng([]):  # building seeds the generator
        return TrainedModel(validated(stored), trained).eval()


def _at_points(schema: Schema) -> Examples:
    def field(name: str, size: int) -> Field:
        return Field(name, missing((size, 1)), "cx", Path())

    given, targets = (
        [field(name, math.prod(shape)) for name, shape in side.items()] for side in (schema.inputs, schema.targets)
    )
    inputs = [*targets[: len(schema.state)], *given, field("position", schema.dims)]
    return Examples(inputs, targets, schema.history, range(1), range(1), diagnostics=schema.diagnostics)


class TrainedModel(nn.Module):
    """Maps (batch, channel, *grid) to the same, in the data's units. `inputs` and `outputs` name the channels.

    A forecast takes (batch, history, channel, *grid), with the latest frame last, and returns the next frame. For
    points, the grid is one axis, and the last inputs are the positions. A diffusion model draws one sample.
    """

    mean: Tensor
    std: Tensor
    target_mean: Tensor
    target_std: Tensor
    bounds: Tensor

    def __init__(self, config: Config, trained: Trained) -> None:
        super().__init__()
        outline, self._positions = trained.outline, trained.data.get("dims", 0)
        if self._positions:
            examples = _at_points(schema_of(outline))
            model = build_point_model(
                config, {key: trained.data[key] for key in ("in_channels", "out_channels", "dims")}
            )
        else:
            examples = outlined_examples(outline, config.data.coarsen)
            model = build_model(
                config, replace(examples, periodic=periodic_axes(examples.targets[0], config.data.periodic))
            )
        self.network, self.history, self._examples = with_weights(model, trained), examples.history, examples
        self.inputs, self.outputs = labels(examples.inputs), labels(examples.targets)
        self._calendar = ((outline.get("time") or {}).get("ends") or [0, {}])[1].get("calendar", "standard")
        self._on_cells, self._shared = outline.get("graph") == "cells", outline.get("shared_corners", 0)
        self._wiring = Wiring(examples.condition_channels, (), ())
        self._sampler_steps = config.task.sampler_steps if config.task.name == "diffusion" else 0
        given, wanted = trained.statistics.input, trained.statistics.target
        tables = {"mean": given.mean, "std": given.std, "target_mean": wanted.mean, "target_std": wanted.std}
        for name, table in (tables | {"bounds": bounds_of(config.data.bounds, examples)}).items():
            self.register_buffer(name, torch.tensor(table).view(*table.shape, *[1] * len(examples.grid)))

    def extra_repr(self) -> str:
        return f"inputs={self.inputs}, outputs={self.outputs}, history={self.history}"

    def forward(self, x: Tensor, dates: Sequence[object] | None = None, cells: Tensor | None = None) -> Tensor:
        """With the `dates` of each example's latest frame, `x` lacks the computed forcings, which are filled in.

        A model that was trained on a mesh's cells needs them: the numbers of each one's corners, filled up with -1.
        """
        examples, dims = self._examples, len(self._examples.grid)
        frames = (x[:, None] if self.history <= 1 and x.dim() == dims + 2 else x).to(self.mean.dtype)
        expected = [label for field in examples.inputs if dates is None or not field.computed for label in field.labels]
        if frames.dim() != dims + 3 or frames.shape[1:3] != (max(self.history, 1), len(expected)):
            shape = (
                f"(batch, {f'{self.history} frames, ' if self.history else ''}{len(expected)} channels, {dims} axes)"
            )
            hint = " With dates=, leave out the computed ones." if any(own.computed for own in examples.given) else ""
            raise UserError(
                f"the model takes {shape}, but got {tuple(x.shape)}. Its channels are: {', '.join(expected)}.{hint}"
            )
        width = channels(examples.state)
        latest, given = frames[:, -1, :width], frames[:, -1, width:]
        given = given if dates is None else self._with_forcings(given, dates)
        changes = frames[:, :, :width].diff(dim=1).flatten(1, 2)
        normalised = (torch.cat([latest, changes, given], 1) - self.mean) / self.std
        dtype = next((own.dtype for own in self.network.parameters() if own.is_floating_point()), torch.float32)
        output = (
            self._predict(normalised.nan_to_num(0, 0, 0).to(dtype), latest, cells) * self.target_std + self.target_mean
        )
        output = torch.cat([output[:, :width] + latest, output[:, width:]], 1)
        return output.clamp(*self.bounds).to(x.dtype if x.is_floating_point() else torch.float32)

    def _edges(self, cells: Tensor | None, batch: int, count: int) -> Tensor:
        """Make the graph of training, with the nodes of a batch numbered through."""
        table = np.empty(0) if cells is None else torch.as_tensor(cells).numpy(force=True)
        if table.ndim != 2 or (len(table) != count if self._shared else table.max() >= count):
            raise UserError(
                "this model was trained on the cells of a mesh. Give them as cells=, of shape (cells, corners)."
            )
        edges = torch.from_numpy(edges_of_table(slice(0, count), table, max(count, table.max() + 1), self._shared))
        return torch.cat([edges + row * count for row in range(batch)], 1)

    def _predict(self, x: Tensor, latest: Tensor, cells: Tensor | None) -> Tensor:
        if self._positions:
            graph = (self._edges(cells, len(x), x.shape[2]).to(x.device),) if self._on_cells else ()
            return self.network(x[:, : -self._positions].mT, x[:, -self._positions :].mT, *graph).mT
        if not self._sampler_steps:
            return self.network(*self._wiring.split(x))

        noise = x.new_empty(len(x), len(self.outputs), *x.shape[2:]).normal_()
        absent = torch.cat([latest.isnan(), torch.zeros_like(noise[:, latest.shape[1] :], dtype=torch.bool)], 1)
        return sample(velocity_of(self.network, self._wiring.split(x), absent), noise, self._sampler_steps)

    def _with_forcings(self, read: Tensor, dates: Sequence[object]) -> Tensor:
        first = self._examples.targets[0]
        time = as_dates(AxisValues(np.array([str(date) for date in dates]), {"calendar": self._calendar}))
        if not time.is_dated or len(dates) != len(read) or read.shape[2:] != first.grid:
            raise UserError(
                f"dates= needs a date such as 2019-03-01T06 for each example, and the grid of training, {first.grid}."
            )
        first = with_coordinate(first, first.axes.index("t"), time) if "t" in first.axes else first
        parts, region = [], tuple(slice(0, n) for n in first.grid)
        for field in self._examples.given:
            if field.computed:
                parts.append(read.new_tensor(computed_field(field.name, first).read(0, range(len(dates)), region)))
            else:
                parts.append(read[:, : field.size("c")])
                read = read[:, field.size("c") :]
        return torch.cat(parts, 1) if parts else read
