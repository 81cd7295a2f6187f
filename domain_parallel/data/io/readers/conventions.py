"""What names and attributes say of an array, mostly by the CF conventions: packing, gaps and the meaning of axes."""

import re
from dataclasses import replace

import numpy as np

from ..arrays import REAL, AxisValues, LazyArray, Region
from ..dates import as_dates
from ..transforms import flipped, transposed

PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
NEVER_WRITTEN = np.float64(9.969209968386869e36)  # NetCDF's own fill value for floats, which xarray takes for a number

CHANNELS = ("channel", "channels", "component", "variable")
# A kind is an axis letter, or one of those below whose letter depends on the other axes.
KIND_BY_NAME = {
    **dict.fromkeys(["sample", "samples", "batch", "member", "number", "realization", "trajectory"], "n"),
    **dict.fromkeys(["time", "valid_time", "t", "month", "date"], "t"),
    **dict.fromkeys(CHANNELS, "c"),
    **dict.fromkeys(["level", "lev", "plev", "pressure_level", "isobaricinhpa"], "c"),
    **dict.fromkeys(["x", "y"], "x"),
    **dict.fromkeys(["lat", "latitude"], "latitude"),
    **dict.fromkeys(["lon", "longitude"], "longitude"),
    **dict.fromkeys(["z", "depth", "height", "altitude"], "vertical"),
}
OTHER_LEVELS = r"((model|soil|sigma|hybrid)_?)?(level|layer)s?(_number)?|levelist|hybrid|isobaric\d*|depth[tuvw]"
KIND_BY_ATTRIBUTE = [
    ("units", r"degrees?_?n(orth)?", "latitude"),
    ("units", r"degrees?_?e(ast)?", "longitude"),
    ("standard_name", "latitude", "latitude"),
    ("standard_name", "longitude", "longitude"),
    ("standard_name", "realization", "n"),
    ("standard_name", "time", "t"),
    ("units", ".+ since .+|day as .+", "t"),
    ("axis", "t", "t"),
    ("units", "h?pa|mbar|millibars?", "c"),
    ("axis", "z", "vertical"),
    ("positive", "up|down", "vertical"),
    ("axis", "[xy]", "x"),
]


def decoded(array: LazyArray) -> LazyArray:
    """Have xarray apply the packing attributes to each block.

    It gets one at a time, and only fill values that occur: otherwise it would make two copies in float64.
    """
    attrs, dims = array.attrs, [f"axis_{axis}" for axis in range(len(array.shape))]
    fills = [fill for key in ("_FillValue", "missing_value") for fill in np.ravel(attrs.get(key, []))]
    fills = [fill for fill in [*fills, NEVER_WRITTEN] if np.asarray(fill).dtype.kind in REAL]

    def decode(values: np.ndarray, **packing: object) -> np.ndarray:
        import xarray  # a second of start-up that plain arrays need not pay

        return xarray.conventions.decode_cf_variable("", xarray.Variable(dims, values, packing)).values

    def read(region: Region) -> np.ndarray:
        values = array.read(region)
        stored = values.dtype
        if stored.kind not in REAL:
            return values
        if unsigned := stored.kind == "i" and str(attrs.get("_Unsigned")).lower() == "true":
            values = decode(values, _Unsigned="true")
        for fill in fills:
            with np.errstate(over="ignore"):  # an attribute may be wider than the values
                fill = stored.type(fill) if stored.kind == "f" else fill
            fill = fill.item() + 256**stored.itemsize if unsigned and fill < 0 else fill
            if (values == fill).any():
                values = decode(values, missing_value=fill)
        scaling = {key: float(np.ravel(attrs[key])[0]) for key in ("scale_factor", "add_offset") if key in attrs}
        return decode(values, **scaling) if scaling else values  # Python's floats make it compute in float64

    return replace(array, read=read, attrs={key: value for key, value in attrs.items() if key not in PACKING})


def kind_of(dim: str, coordinate: AxisValues | None) -> str | None:
    attrs = coordinate.attrs if coordinate else {}
    told = (kind for key, text, kind in KIND_BY_ATTRIBUTE if re.fullmatch(text, str(attrs.get(key, "")).lower()))
    named = KIND_BY_NAME.get(re.sub("^grid_|^.*_(?=channel$)", "", dim.lower()))
    return next(told, named) if named in (None, "x", "vertical") else named


def is_level(dim: str, coordinate: AxisValues | None) -> bool:
    if (kind := kind_of(dim, coordinate)) is None:
        return bool(re.fullmatch(OTHER_LEVELS, dim.lower()))
    return kind in ("c", "vertical") and not dim.lower().endswith(CHANNELS)


def understood(array: LazyArray) -> LazyArray:
    """Give the named axes their meaning, if that is clear, and put north first, ahead of the longitude."""
    dims = array.dims or ()
    kinds = [kind_of(dim, array.coordinates.get(dim)) for dim in dims]
    times = {dim: as_dates(own) for dim, own in array.coordinates.items() if kind_of(dim, own) == "t"}
    array = replace(array, coordinates={**array.coordinates, **times})
    on_globe = "latitude" in kinds and "longitude" in kinds
    letters = {"latitude": "x", "longitude": "x", "vertical": "c" if on_globe else "x"}
    axes = [letters.get(kind or "", kind) for kind in kinds]
    has_grid = any(kind in ("x", "latitude", "longitude") for kind in kinds)
    last_leading = max((i for i, axis in enumerate(axes) if axis in ("n", "t")), default=-1)
    for i, axis in enumerate(axes):
        # Beside a known grid, or ahead of the time, an unknown axis could be anything, unless it has no extent.
        if axis is None and (has_grid or i < last_leading):
            axes[i] = "c" if array.shape[i] == 1 else "?"
    spelled = "".join(axis or "x" for axis in axes)
    array = replace(array, axes=None if "?" in spelled else spelled)
    if "latitude" in kinds:
        array = replace(array, latitude=dims[kinds.index("latitude")])
    if on_globe and (first := kinds.index("longitude")) < (second := kinds.index("latitude")):
        order = [{first: second, second: first}.get(i, i) for i in range(len(dims))]
        array = replace(transposed(array, order), swapped=(dims[first], dims[second]))
    return flipped(array, array.latitude) if array.latitude and all(array.shape) and array.south_first else array
