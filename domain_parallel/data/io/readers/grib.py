"""GRIB files, by cfgrib and ecCodes."""

import math
import warnings
from pathlib import Path

import numpy as np

from ....errors import UserError
from ..arrays import Arrays, LazyArray, Limit, library
from .netcdf import arrays_of

# No index is left beside the file, and a damaged message is not passed over.
OPTIONS = {"indexpath": "", "errors": "raise"}


def open_grib(path: Path, limit: Limit) -> Arrays:
    """Read each frame at its valid time. A name that comes on several kinds of level gets the kind as a suffix."""
    cfgrib = library("cfgrib", "grib", path)

    def datasets(*time_dims: str) -> list:
        with warnings.catch_warnings(action="ignore"):
            options = OPTIONS | {"time_dims": time_dims}
            return cfgrib.open_datasets(
                str(path.absolute()), options, cache=False, decode_times=False, decode_timedelta=False
            )

    for dataset in datasets("time", "step"):
        if "valid_time" in dataset and len(np.unique(dataset.valid_time)) < dataset.valid_time.size:
            raise UserError(f"{path} holds several forecasts for the same time. Keep one step of each, or one start.")
    found: list[tuple[str, LazyArray]] = []
    for dataset in datasets("valid_time"):
        for variable in dataset.data_vars.values():
            points = variable.dims[-1 if variable.dims[-1] == "values" else -2 :]
            chunks = tuple(n if dim in points else 1 for dim, n in variable.sizes.items())
            limit.check(8 * math.prod(chunks), f"a message in {path}")
            variable.encoding.update(chunks=chunks, compressors=True)
            variable.attrs["coordinates"] = " ".join(name for name in variable.coords if name not in variable.dims)
        found += arrays_of(dataset, path, limit).items()
    names = [name for name, _ in found]
    arrays = {f"{n}_{a.attrs.get('GRIB_typeOfLevel')}" if names.count(n) > 1 else n: a for n, a in found}
    if len(arrays) < len(found):
        raise UserError(f"{path} holds a variable in several forms, such as on two grids. Keep one, with grib_copy.")
    return arrays
