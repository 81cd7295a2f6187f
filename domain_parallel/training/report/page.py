"""A run's report: one page that needs no other file, no network and no script."""

import base64
import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from html import escape

from ..config.compose import as_yaml
from ..config.schema import Config
from ..tasks.base import Results, Row, Section
from .pictures import draw_losses

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2024; background: white; max-width: 72rem; margin: 0 auto;
  padding: 1rem 1.5rem 3rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem } h2 { font-size: 1.15rem; margin: 2rem 0 .5rem; border-bottom: 1px solid #d8dce0 }
p { color: #555d66; margin: .3rem 0 .6rem } img { max-width: 100%; display: block }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1rem 1.5rem } dt { font-weight: 600 } dd { margin: 0 }
.wide, pre { overflow-x: auto } pre { background: #f4f5f7; padding: .8rem; font-size: 13px }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal; margin-top: .5rem }
th, td { padding: .15rem .8rem; text-align: right; border-bottom: 1px solid #e8eaed }
"""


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


def page(config: Config, facts: Sequence[Row], results: Results, losses: Mapping[int, float]) -> bytes:
    title = f"{config.model.name} {config.task.name}: {config.run.dir}"
    curve = Section("Training loss", f"{len(losses):,} steps.", partial(draw_losses, losses) if losses else None)
    rows = "".join(element("dt", label) + element("dd", text) for label, text in [*facts, *results.rows])
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{element('title', title)}<style>{STYLE}</style></head><body>",
        f"{element('h1', title)}<dl>{rows}</dl>",
        *map(section_of, [curve, *results.sections]),
        f"<h2>Configuration</h2>{element('pre', as_yaml(config))}</body></html>\n",
    ]
    return "\n".join(parts).encode(errors="replace")  # a file's name need not be UTF-8


def element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def section_of(section: Section) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        return f"<tr>{''.join(element(tag, cell) for cell in cells)}</tr>"

    html = element("h2", section.title) + element("p", section.caption) * bool(section.caption)
    if section.draw:
        image = base64.b64encode(png(section)).decode()
        html += f'<img alt="{escape(section.title)}" src="data:image/png;base64,{image}">'
    if section.table:
        rows = "".join(row("td" if i else "th", cells) for i, cells in enumerate(section.table))
        html += f'<div class="wide"><table>{rows}</table></div>'
    return f"<section>{html}</section>"
