"""NumPy's and PyTorch's files, whose axes have no names."""

import functools
import math
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
import torch

from ....errors import UserError
from ..arrays import REAL, UNNAMED, LazyArray, Limit, Region, check_length, reading


def read_whole(shape: tuple[int, ...], size: int, load: Callable[[], np.ndarray], what: str, limit: Limit) -> LazyArray:
    """An array that is loaded when it is first used, and then kept."""
    Limit(limit.gigabytes).keep(size, what)

    @functools.cache
    def values() -> np.ndarray:
        limit.keep(size, what)
        return load()

    return LazyArray(shape, lambda region: values()[region])


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    old = np.lib.format.read_magic(file) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    return shape, dtype


def open_npy(path: Path, limit: Limit) -> dict[str, LazyArray]:
    with open(path, "rb") as file:
        shape, dtype = npy_header(file)
        if dtype.hasobject:
            raise UserError(f"{path} holds Python objects, and loading them could run code. Save numbers instead.")
        check_length(path, file.tell() + math.prod(shape) * dtype.itemsize)

    def read(region: Region) -> np.ndarray:
        # Mapping anew for each block keeps no file open, and notices one that has since been cut short.
        return np.asarray(np.lib.format.open_memmap(path, mode="r")[region])

    return {UNNAMED: LazyArray(shape, read)} if dtype.kind in REAL else {}


def open_folder(path: Path, limit: Limit) -> dict[str, LazyArray]:
    arrays: dict[str, LazyArray] = {}
    for file in sorted(path.glob("[!.]*.npy")):
        with reading(file):
            arrays.update((file.stem, array) for array in open_npy(file, limit).values())
    return arrays


def open_npz(path: Path, limit: Limit) -> dict[str, LazyArray]:
    def load(member: str) -> np.ndarray:
        with zipfile.ZipFile(path) as archive, archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name == member.filename:
                continue
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others inflate without bound
                raise ValueError(f"{name} is not compressed as numpy.savez_compressed does it")
            Limit(limit.gigabytes).keep(member.file_size, f"{name} in {path}")  # even a header may be huge
            with archive.open(member) as file:
                shape, dtype = npy_header(file)
            if dtype.kind not in REAL:
                continue
            if math.prod(shape) * dtype.itemsize > member.file_size:
                raise ValueError(f"{name} is shorter than its shape {shape} needs")
            whole = functools.partial(load, member.filename)
            arrays[name] = read_whole(shape, member.file_size, whole, f"{name} in {path}", limit)
    return arrays


def open_pt(path: Path, limit: Limit) -> dict[str, LazyArray]:
    # Only a zip of uncompressed members can be mapped: torch would take compressed bytes for the values.
    mappable, size = False, path.stat().st_size
    with open(path, "rb") as file:
        if file.read(2) == b"PK":
            members = zipfile.ZipFile(file).infolist()
            mappable = all(member.compress_type == zipfile.ZIP_STORED for member in members)
            size = sum(member.file_size for member in members)
    if not mappable:
        limit.keep(size, str(path))
    try:
        content = torch.load(path, map_location="cpu", mmap=mappable, weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds more than plain tensors, and loading it could run code; or it is damaged. "
            "Save a dict of tensors instead."
        ) from error

    def as_array(tensor: torch.Tensor) -> LazyArray:
        def read(region: Region) -> np.ndarray:
            block = tensor.detach()[region]
            narrow = block.is_floating_point() and block.element_size() < 4  # numpy lacks most of these types
            return (block.float() if narrow else block).numpy(force=True)

        return LazyArray(tuple(tensor.shape), read)

    named = content if isinstance(content, dict) else {UNNAMED: content}
    return {
        str(name): as_array(value)
        for name, value in named.items()
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_complex()
    }
