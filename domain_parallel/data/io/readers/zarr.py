"""Zarr stores in a folder, of format 2 or 3."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ....errors import UserError
from ..arrays import REAL, UNNAMED, Arrays, LazyArray, Limit, library
from .anemoi import anemoi_arrays, is_anemoi
from .conventions import decoded
from .netcdf import arrays_of, open_dataset

if TYPE_CHECKING:
    from zarr import Array

METADATA = ("zarr.json", ".zarray", ".zgroup")
# A store names the code that decodes it, and that could be pickle.
PLAIN_CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd", "pcodec", "zfpy"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
    *("adler32", "crc32", "crc32c", "fletcher32"),
    *("bytes", "sharding_indexed", "transpose", "vlen-utf8"),
}
ZEROS_COUNT = "has zarr's fill value of 0, and its zeros count as values. If they are gaps, set its missing_value to 0."


def is_store(path: Path) -> bool:
    return any((path / name).is_file() for name in METADATA)


def codecs_in(metadata: dict[str, Any]) -> Iterator[str]:
    for key in ("compressor", "filters", "codecs", "index_codecs"):
        found = metadata.get(key) or []
        for codec in found if isinstance(found, list) else [found]:
            if isinstance(codec, dict):
                yield from (str(codec[key]) for key in ("id", "name") if key in codec)
                yield from codecs_in(codec.get("configuration", {}))
            else:
                yield str(codec)


def check_codecs(path: Path) -> None:
    files = [file for name in METADATA for file in [path / name, *path.glob(f"*/{name}")] if file.is_file()]
    for file in files:
        for codec in codecs_in(json.loads(file.read_bytes())):
            if codec.removeprefix("numcodecs.") not in PLAIN_CODECS:
                raise UserError(
                    f"{file.parent} is encoded with '{codec}', and decoding that could run code. "
                    "Save it as plain numbers, with a codec such as zstd or blosc."
                )


def open_zarr(path: Path, limit: Limit) -> Arrays:
    zarr = library("zarr", "zarr", path)
    check_codecs(path)
    # Consolidated metadata is a second copy, which was not checked.
    root = zarr.open(path.absolute(), mode="r", use_consolidated=False) if is_group(path) else None
    stored = dict(sorted(root.arrays())) if root is not None else {UNNAMED: zarr.open_array(path.absolute(), mode="r")}
    for name, array in stored.items():
        limit.check(math.prod(array.chunks) * array.dtype.itemsize, f"a chunk of {name} in {path}")

    def has_names(array: "Array") -> bool:
        names = getattr(array.metadata, "dimension_names", None) or ()
        return not array.ndim or "_ARRAY_DIMENSIONS" in array.attrs or any(names)

    nameless = {
        name: decoded(LazyArray(array.shape, array.__getitem__, attrs=dict(array.attrs), chunks=array.chunks))
        for name, array in stored.items()
    }
    if root is not None and is_anemoi(nameless):
        return anemoi_arrays(nameless, root.attrs, limit)
    if root is None or not all(map(has_names, stored.values())):
        return {name: array for name, array in nameless.items() if stored[name].dtype.kind in REAL}

    # xarray takes the fill value of format 2 for the mark of missing values. But 0 is zarr's own default.
    dataset = open_dataset(path, engine="zarr", consolidated=False)
    zeros = [
        name
        for name, variable in dataset.variables.items()
        if root.metadata.zarr_format == 2
        and variable.attrs.get("_FillValue") == 0
        and "scale_factor" not in variable.attrs
    ]
    for name in zeros:
        del dataset.variables[name].attrs["_FillValue"]
    arrays = sorted(arrays_of(dataset, path, limit).items())
    return {name: replace(array, remark=ZEROS_COUNT) if name in zeros else array for name, array in arrays}


def is_group(path: Path) -> bool:
    if (path / "zarr.json").is_file():
        return json.loads((path / "zarr.json").read_bytes()).get("node_type") == "group"
    return (path / ".zgroup").is_file()
