"""An HTML page that needs no other file, no network and no script, for a run's report and for `explain`."""

from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from typing import NamedTuple

from ..layout.cut import Layout, Split, coordinates
from .text import Cells, cut_text

SIDE = 420  # pixels across a drawing


class Rectangle(NamedTuple):
    """A piece in a drawing, whose sides are 1 long."""

    x: float
    y: float
    width: float
    height: float
    share: float  # of the largest piece
    ranks: list[int]
    where: str


class Drawing:
    """A layout's pieces in the plane of two of its cuts."""

    def __init__(self, label: str, layout: Layout, splits: list[Split]) -> None:
        self.label, self.shape, self.cut = label, layout.shape, cut_text(layout)
        rows, columns = (*splits, Split((), None, (0, 1)))[:2]
        # A flattened grid has its rows cut in a long period, and its columns in a short one.
        tall = rows.period // columns.period if rows.dim == columns.dim else rows.period
        wide = columns.period if columns.axes else (*layout.shape[(rows.dim or 0) + 1 :], tall)[0]
        self.height = SIDE * min(max(tall / wide, 0.3), 0.8)
        holders: dict[tuple[int, int], list[int]] = {}
        for rank, place in enumerate(coordinates(layout.mesh)):
            holders.setdefault((layout.part(rows.axes, place), layout.part(columns.axes, place)), []).append(rank)
        self.pieces = []
        for (row, column), ranks in holders.items():
            height, width = rows.sizes[row], columns.sizes[column]
            if share := height * width / (max(rows.sizes) * max(columns.sizes)):
                corner = columns.bounds[column] / columns.period, rows.bounds[row] / rows.period
                where = ", ".join(f"{s.bounds[at]}:{s.bounds[at + 1]}" for s, at in zip(splits, (row, column)))
                self.pieces.append(
                    Rectangle(*corner, width / columns.period, height / rows.period, share, ranks, where)
                )


def drawings_of(layouts: Iterable[tuple[str, Layout]]) -> Iterator[Drawing]:
    """Draw each labelled layout that looks unlike those before. The batch's cut shows only where there is room."""
    seen = set()
    for label, layout in layouts:
        splits = [split for split in layout.splits if split.dim is not None and split.parts > 1]
        splits = sorted(splits, key=lambda split: (split.dim or 0, -split.period))[-2:]
        look = tuple((split.axes, *(bound / split.period for bound in split.bounds)) for split in splits)
        if splits and look not in seen:
            seen.add(look)
            yield Drawing(label, layout, splits)


class Part(NamedTuple):
    """A heading, and what stands under it."""

    title: str
    caption: str = ""
    table: Cells = ()
    left: int = 0  # so many of its columns are flush left
    png: bytes | None = None
    drawings: Sequence[Drawing] = ()
    code: str = ""
    is_warning: bool = False


def render(title: str, parts: Sequence[Part], summary: Sequence[str] = (), facts: Cells = ()) -> bytes:
    """Fill in `page.html`. The lines of `summary` and the labelled `facts` come before the parts."""
    import jinja2  # which a program that writes no page need not load

    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    text = template.render(title=title, parts=parts, summary=summary, facts=facts, side=SIDE, b64encode=b64encode)
    return text.encode(errors="replace")  # a file's name need not be UTF-8
