"""NumPy's and PyTorch's files, whose axes have no names."""

import functools
import io
import math
import pickle
import struct
import zipfile
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np
import torch

from ....errors import UserError
from ..arrays import REAL, UNNAMED, Arrays, LazyArray, Limit, Region, check_length, reading

SKIPPED_AT_ONCE = 1 << 18  # bytes


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    order: Literal["C", "F"]
    dtype: np.dtype
    start: int  # the offset of the values
    end: int


def npy_header(file: IO[bytes]) -> NpyHeader:
    head, npy = io.BytesIO(file.read(1 << 14)), np.lib.format  # numpy refuses longer headers, but only after reading
    read = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read(head)
    end = head.tell() + math.prod(shape) * dtype.itemsize
    return NpyHeader(shape, "F" if fortran else "C", dtype, head.tell(), end)


def mapped(path: Path, header: NpyHeader, offset: int = 0) -> LazyArray:
    """Read the .npy data at `offset` through a new memory map for each block, which keeps no file open."""

    def read(region: Region) -> np.ndarray:
        return np.asarray(np.memmap(path, header.dtype, "r", offset + header.start, header.shape, header.order)[region])

    return LazyArray(header.shape, read)


def open_npy(path: Path, limit: Limit) -> Arrays:
    with open(path, "rb") as file:
        header = npy_header(file)
    if header.dtype.hasobject:
        raise UserError(f"{path} holds Python objects, and loading them could run code. Save numbers instead.")
    check_length(path, header.end)
    return {UNNAMED: mapped(path, header)} if header.dtype.kind in REAL else {}


def open_folder(path: Path, limit: Limit) -> Arrays:
    arrays: Arrays = {}
    for file in sorted(path.glob("[!.]*.npy")):
        with reading(file):
            arrays.update((file.stem, array) for array in open_npy(file, limit).values())
    return arrays


def open_npz(path: Path, limit: Limit) -> Arrays:
    arrays = {}
    with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        for member in (member for member in archive.infolist() if member.filename.endswith(".npy")):
            name = member.filename.removesuffix(".npy")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others inflate without bound
                raise ValueError(f"{name} is not compressed as numpy.savez_compressed does it")
            with archive.open(member) as stream:
                header = npy_header(stream)
            if header.dtype.kind not in REAL:
                continue
            if header.end > member.file_size:
                raise ValueError(f"{name} is shorter than its shape {header.shape} needs")
            if member.compress_type == zipfile.ZIP_STORED:
                file.seek(member.header_offset + 26)  # the lengths of the two fields that end a member's header
                arrays[name] = mapped(path, header, file.seek(sum(struct.unpack("<HH", file.read(4))), io.SEEK_CUR))
            else:
                read = functools.partial(inflate, path, member, header)
                arrays[name] = LazyArray(header.shape, read, inflated_bytes=member.file_size)
    return arrays


def check_sums(path: Path) -> None:
    """Read past the uncompressed members of an .npz file. That compares their checksums, which a memory map skips."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.compress_type == zipfile.ZIP_STORED:
                with archive.open(member) as stream:
                    while stream.read(SKIPPED_AT_ONCE):
                        pass


def inflate(path: Path, member: zipfile.ZipInfo, header: NpyHeader, region: Region) -> np.ndarray:
    """Read a block of a compressed member. What lies ahead of it is inflated and dropped."""

    def block(start: int, shape: tuple[int, ...], spans: list[range]) -> np.ndarray:
        sizes, stride = [len(span) for span in spans], math.prod(shape[1:]) * header.dtype.itemsize
        if tuple(sizes[1:]) != shape[1:]:
            return np.stack([block(start + i * stride, shape[1:], spans[1:]) for i in spans[0]])
        start += spans[0].start * stride if spans else 0
        while (ahead := start - stream.tell()) and stream.read(min(ahead, SKIPPED_AT_ONCE)):
            pass  # `seek` would inflate many megabytes at once
        return np.frombuffer(stream.read(math.prod(sizes) * header.dtype.itemsize), header.dtype).reshape(sizes)

    spans = [range(n)[part] for part, n in zip(region, header.shape)]
    with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        if header.order == "F":
            return block(header.start, header.shape[::-1], spans[::-1]).T
        return block(header.start, header.shape, spans)


def open_pt(path: Path, limit: Limit) -> Arrays:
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
