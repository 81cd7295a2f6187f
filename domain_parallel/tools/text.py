"""Sizes, times, cuts, gathers and tables as text, for the terminal and for pages."""

import io
from collections import Counter
from collections.abc import Sequence

from ..errors import Gather
from ..layout.cut import Layout, sizes_in_words

Cells = Sequence[Sequence[str]]  # a table's rows, with the headings first


def size_text(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def time_text(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 99 else f"{seconds:,.0f} s"


def table_text(rows: Cells, left: int = 0) -> str:
    """Align a table, with its first `left` columns flush left."""
    from rich import console, table  # which a program that prints no table need not load

    columns = (table.Column(justify="left" if at < left else "right") for at in range(len(rows[0])))
    grid, output = table.Table.grid(*columns, padding=(0, 2)), io.StringIO()
    for row in rows:
        grid.add_row(*row)
    console.Console(
        file=output, width=1 << 16, markup=False, emoji=False, color_system=None, force_jupyter=False
    ).print(grid)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def shape_text(layout: Layout) -> str:
    return "x".join(map(str, layout.shape))


def cut_text(layout: Layout) -> str:
    """Describe a cut dim by dim. A flattened grid reads as the rows and columns that it was."""
    words = ["one holder"] if any(split.dim is None for split in layout.splits) else []
    for dim, extent in enumerate(layout.shape):
        if splits := [split for split in layout.splits_on(dim) if split.parts > 1]:
            units = [split.period for split in splits[1:]] + [1]
            cuts = [sizes_in_words([size // unit for size in split.sizes]) for split, unit in zip(splits, units)]
            repeat = f" every {splits[0].period}" if splits[0].period < extent else ""
            words.append(f"dim {dim}: {' by '.join(cuts)}{repeat}")
    if layout.partial:
        words.append(f"{layout.reduction} pending")
    return ", ".join(words) or "replicated"


def gathers_text(gathers: Sequence[tuple[str, Gather]]) -> str:
    """List gathers, each given with its module's name, once for each op and line."""
    counts, lines = Counter((gather.op, gather.where[1:]) for _, gather in gathers), ["Gathered:"]
    for module, gather in gathers:
        if count := counts.pop((gather.op, gather.where[1:]), 0):
            times, inside = f", {count} times" if count > 1 else "", f"in {module.lstrip('.')}, " if module else ""
            lines.append(f"  {gather.op} {gather.reason}: {size_text(gather.nbytes)} ({gather.layout}){times},")
            lines.append(f"    {inside}at {gather.where.place}: {gather.where.source}")
    return "\n".join(lines) if gathers else "Nothing is gathered."
