"""Says how a set of clouds was understood."""

import math

from omegaconf import DictConfig

from ...errors import UserError
from ..inspection import Row, line, listed
from .clouds import Clouds, Shapes
from .loading import FOR_POINTS, load_clouds


def named(shapes: Shapes) -> str:
    return ", ".join(
        name + f" ({math.prod(shape)} channels)" * (math.prod(shape) > 1) for name, shape in shapes.items()
    )


def counted(*parts: Clouds) -> str:
    counts = [cloud.points for clouds in parts for cloud in clouds.samples]
    return " to ".join(f"{count:,}" for count in dict.fromkeys([min(counts), max(counts)]))


def understood(clouds: Clouds, test: Clouds) -> list[Row]:
    schema = clouds.schema
    positions = f"{', '.join(schema.positions)}, in {schema.dims}-D"
    if clouds.grid is not None:
        positions = f"those of a grid of {' x '.join(map(str, clouds.grid.grid))}, taken as scattered points"
    rows = [("positions", positions), ("inputs", named(schema.inputs) or "only the positions")]
    rows.append(("targets", named(schema.targets)))
    if unused := [name for name in clouds.holds if name not in (*schema.positions, *schema.inputs, *schema.targets)]:
        rows.append(("not used", ", ".join(text for _, text in listed("", unused))))
    return [*rows, ("points", f"{counted(clouds, test)} in a sample")]


def inspect_points(data: DictConfig, task: DictConfig) -> tuple[str, bool]:
    """The report, and whether a model for points can read the data."""
    try:
        train, test = load_clouds(data, task, split=False)
    except UserError as error:
        problem, *holds = str(error).split("\n", 1)
        return "\n".join(
            [line("data", str(data.path)), line("not possible", problem), *(line("", h) for h in holds)]
        ), False
    rows = [("data", str(train.path)), *listed("first holds", [f"{name} {a}" for name, a in train.holds.items()])]
    rows += [("", ""), (FOR_POINTS, "")]
    examples = f"{len(train):,} to train on, {len(test):,} to test on" + ": give data.test_path" * (not len(test))
    rows += [(f"  {label}", text) for label, text in [*understood(train, test), ("examples", examples)]]
    return "\n".join(line(*row) for row in rows), True
