"""Checks of NetCDF's two containers that its library leaves out."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from ....errors import UserError
from ..arrays import Limit, check_length, library

if TYPE_CHECKING:
    from h5py import File, HLObject

CLASSIC_TYPE_SIZES = dict(enumerate([1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8], 1))


def checked_hdf5(path: Path, limit: Limit) -> "File":
    """Open an HDF5 file, unless it would have other files read or a huge chunk inflated."""
    h5py = library("h5py", "hdf5", path)

    def refuse(name: str) -> None:
        raise UserError(f"{name} in {path} refers to another file, which is never followed. Store the values in it.")

    def check(name: str, item: "HLObject") -> None:
        if isinstance(item, h5py.Dataset):
            if item.external or item.is_virtual:
                refuse(name)
            limit.check(math.prod(item.chunks or ()) * item.dtype.itemsize, f"a chunk of {name} in {path}")

    file = h5py.File(path, "r", locking=False)
    try:
        if external := file.visititems_links(lambda name, link: name if isinstance(link, h5py.ExternalLink) else None):
            refuse(external)
        file.visititems(check)
    except BaseException:
        file.close()
        raise
    return file


def classic_length(path: Path) -> int:
    """Return the bytes that a NetCDF 3 file must have, by its header."""
    with open(path, "rb") as file:
        version = file.read(4)[-1]
        wide = 8 if version == 5 else 4

        def number(size: int = wide) -> int:
            if len(raw := file.read(size)) < size:
                check_length(path, file.tell() + size - len(raw))
            return int.from_bytes(raw)

        def skip(size: int) -> None:
            file.seek(size + -size % 4, 1)

        def entries() -> range:
            number(4)  # the list's tag
            return range(number())

        def skip_attributes() -> None:
            for _ in entries():
                skip(number())
                skip(CLASSIC_TYPE_SIZES[number(4)] * number())

        records, lengths = number(), []
        for _ in entries():
            skip(number())
            lengths.append(number())
        skip_attributes()
        fixed: list[tuple[int, int]] = []
        growing: list[tuple[int, int]] = []
        for _ in entries():
            skip(number())
            shape = [lengths[number()] for _ in range(number())]  # the record axis has length 0
            skip_attributes()
            size = CLASSIC_TYPE_SIZES[number(4)] * math.prod(filter(None, shape))
            number()  # the size again, which overflows for large variables
            (growing if 0 in shape else fixed).append((number(4 if version == 1 else 8), size))

    record = sum(size + -size % 4 if len(growing) > 1 else size for _, size in growing)  # a lone one is not padded
    if 0 < records < 256**wide - 1:  # the largest number stands for "unknown"
        fixed += [(start + (records - 1) * record, size) for start, size in growing]
    return max((start + size for start, size in fixed), default=0)
