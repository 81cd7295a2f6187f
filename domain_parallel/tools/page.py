"""An explanation as one HTML page, without scripts or other files."""

from __future__ import annotations

import itertools
from html import escape
from typing import TYPE_CHECKING

from ..layout.cut import Layout, Split, coordinates
from .explanation import HEAD, cut_text, size_text

if TYPE_CHECKING:
    from .explanation import Explanation, Row

SIDE, PICTURES = 420, 6  # pixels; the most layouts that are drawn

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff }
body { margin: 2em auto; max-width: 76em; padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin-top: 1.8em }
.scroll { overflow-x: auto } .quiet, figcaption { color: #566070 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 2px 10px; text-align: left; white-space: nowrap; border-bottom: 1px solid #e3e7ee }
.number { text-align: right } .warning { color: #a3320b; font-weight: 600 }
figure { display: inline-block; vertical-align: top; margin: 0 1.5em 1em 0; max-width: 420px }
svg { max-width: 100%; height: auto } svg text { font-size: 11px; text-anchor: middle; dominant-baseline: central }
rect { stroke: #fff } rect:hover { fill: #f2b84b }
"""


def _plane(layout: Layout) -> list[Split]:
    """The cuts to draw: two of the domain if there are as many, and else that of the batch too."""
    splits = [split for split in layout.splits if split.dim is not None and split.parts > 1]
    return sorted(splits, key=lambda split: (split.dim or 0, -split.period))[-2:]


def _picture(layout: Layout, label: str) -> str:
    splits = _plane(layout)
    # A flattened grid has its rows cut in a long period, and its columns in a short one.
    nested = len(splits) == 2 and splits[0].dim == splits[1].dim
    tall = splits[0].period // (splits[1].period if nested else 1)
    following = layout.shape[(splits[0].dim or 0) + 1 :]
    wide = splits[1].period if len(splits) == 2 else following[0] if following else tall
    height = SIDE * min(max(tall / wide, 0.3), 0.8)
    holders: dict[tuple[int, ...], list[int]] = {}
    for rank, coordinate in enumerate(coordinates(layout.mesh)):
        holders.setdefault(tuple(layout.part(split.axes, coordinate) for split in splits), []).append(rank)
    largest = max(splits[0].sizes) * (max(splits[1].sizes) if len(splits) == 2 else 1)
    shapes = []
    for parts, ranks in holders.items():
        spans = [(s.bounds[at], s.bounds[at + 1], s.period) for s, at in zip(splits, parts, strict=True)]
        (top, bottom, rows), (left, right, columns) = spans[0], spans[1] if len(spans) == 2 else (0, 1, 1)
        if share := (bottom - top) * (right - left) / largest:
            x, y, w, h = (
                left / columns * SIDE,
                top / rows * height,
                (right - left) / columns * SIDE,
                (bottom - top) / rows * height,
            )
            names = f"rank {ranks[0]}" + f" and {len(ranks) - 1} more" * (len(ranks) > 1)
            where = ", ".join(f"{start}:{stop}" for start, stop, _ in spans)
            shapes.append(
                f'<rect x="{x:.1f}" y="{y:.1f}" width="{w:.1f}" height="{h:.1f}" '
                f'stroke-width="{min(1.5, w / 6, h / 6):.2f}" '
                f'fill="hsl(208 60% {94 - 34 * share**3:.0f}%)"><title>{names}: {where}</title></rect>'
            )
            if w >= 26 and h >= 13:
                shapes.append(f'<text x="{x + w / 2:.1f}" y="{y + h / 2:.1f}" pointer-events="none">{ranks[0]}</text>')
    caption = f"<b>{escape(label)}</b> {' &times; '.join(map(str, layout.shape))}<br>{escape(cut_text(layout))}"
    return (
        f'<figure><svg role="img" aria-label="{escape(label)}" width="{SIDE}" height="{height:.0f}" '
        f'viewBox="0 0 {SIDE} {height:.0f}">'
        f"{''.join(shapes)}</svg><figcaption>{caption}</figcaption></figure>"
    )


def _pictures(explanation: Explanation) -> str:
    named = itertools.chain(
        (("input", layout) for layout in explanation.fullest.inputs),
        (
            (explanation.label(name), row.layout)
            for name, row in explanation.modules.items()
            if name and row.layout and not row.is_deferred
        ),
    )
    distinct: dict[tuple[object, ...], tuple[Layout, str]] = {}
    for label, layout in named:
        if splits := _plane(layout):
            distinct.setdefault(tuple((s.axes, *(b / s.period for b in s.bounds)) for s in splits), (layout, label))
    pictures = "".join(_picture(*pair) for pair in list(distinct.values())[:PICTURES])
    legend = '<p class="quiet">A rectangle is the piece of one rank. The darkest are the largest.</p>'
    return legend + pictures if pictures else "<p>Nothing is cut.</p>"


def _table(head: tuple[str, ...], rows: list[str], left: int) -> str:
    cells = "".join(f'<th class="{"number" * (at >= left)}">{name}</th>' for at, name in enumerate(head))
    return f'<div class="scroll"><table><tr>{cells}</tr>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'


def _cells(texts: tuple[str, ...], left: int) -> str:
    return "".join(f'<td class="{"number" * (at >= left)}">{escape(text)}</td>' for at, text in enumerate(texts))


def _module(explanation: Explanation, row: Row) -> str:
    indent, label = 10 + 14 * explanation.depth(row.name), escape(explanation.label(row.name))
    return f'<td style="padding-left: {indent}px">{label}</td>{_cells(row.cells, left=2)}'


def page_of(explanation: Explanation) -> str:
    full = explanation.fullest
    gathers = [
        _cells(
            (g.op, module.lstrip(".") or explanation.name, g.where.place, g.where.source, size_text(g.nbytes)), left=4
        )
        for module, g in full.gathers
    ]
    ranks = [
        _cells((str(rank), size_text(play.peak_bytes), f"{play.bytes:,}", f"{play.messages:,}"), left=0)
        for rank, play in explanation.ranks.items()
    ]
    ops = [_cells((op, size_text(nbytes)), left=1) for op, nbytes in full.by_op.most_common()]
    title = escape(explanation.title)
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1>",
            f"<p>{'<br>'.join(map(escape, explanation.summary))}</p>",
            f"<h2>Cuts</h2>{_pictures(explanation)}",
            f'<h2 class="{"warning" * bool(gathers)}">Gathers</h2>',
            _table(("op", "module", "line", "code", "size"), gathers, 4) if gathers else "<p>Nothing is gathered.</p>",
            f"<h2>Ranks</h2>{_table(('rank', 'peak memory', 'bytes sent', 'messages'), ranks, 0)}",
            f"<h2>What rank {full.rank} sends</h2>{_table(('op', 'sent'), ops, 1)}" if ops else "",
            '<h2>Modules</h2><p class="quiet">Each with its children, in both passes, on the rank that has most.</p>',
            _table(HEAD, [_module(explanation, row) for row in explanation.modules.values()], 3),
            "</html>",
        ]
    )
