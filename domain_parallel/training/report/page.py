"""A run's report, and its pictures as PNG."""

import io
import warnings
from collections.abc import Mapping, Sequence
from functools import partial

from ...tools.page import Part, render
from ..config.compose import as_yaml
from ..config.schema import Config
from ..tasks.base import Results, Row, Section
from .pictures import draw_losses


def png(section: Section) -> bytes:
    from matplotlib import rc_context  # only the one rank that draws pays for the import
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter

    assert section.draw
    content = io.BytesIO()
    # Names and units are plain text, and may have letters that the font lacks.
    with rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(9, 3), layout="constrained")
        section.draw(figure)
        for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis) if axis.get_scale() == "log"):
            axis.set_major_formatter("{x:g}")  # the usual labels are mathematical text
            axis.set_minor_formatter(LogFormatter(labelOnlyBase=False))
        figure.savefig(content, format="png", dpi=100)
    return content.getvalue()


def page(config: Config, facts: Sequence[Row], results: Results, logged: Sequence[Mapping[str, float]]) -> bytes:
    """`logged` has the lines of metrics.jsonl, if the page is of a training."""
    losses, valid = (
        {int(line["step"]): line[key] for line in logged if line.get(key) is not None} for key in ("loss", "valid_loss")
    )
    curves = (
        [Section("Training loss", f"{len(losses):,} steps.", partial(draw_losses, losses, valid))] if losses else []
    )
    parts = [Part(s.title, s.caption, s.table, png=png(s) if s.draw else None) for s in [*curves, *results.sections]]
    parts.append(Part("Configuration", code=as_yaml(config)))
    return render(f"{config.model.name} {config.task.name}: {config.run.dir}", parts, facts=[*facts, *results.rows])
