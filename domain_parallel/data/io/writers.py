"""New NetCDF files and zarr stores, behind one interface."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .arrays import library


class NetcdfStore:
    def __init__(self, path: Path) -> None:
        import netCDF4

        self.file = netCDF4.Dataset(path.absolute(), "w", clobber=False)

    def create(
        self, name: str, sizes: Mapping[str, int], dtype: np.dtype, attrs: dict[str, Any], chunks: Sequence[int] | None
    ) -> Any:
        """A variable to assign blocks to. One with `chunks` is NaN wherever nothing is assigned."""
        for dim in sizes.keys() - self.file.dimensions.keys():
            self.file.createDimension(dim, sizes[dim])
        kind: Any = str if dtype.kind == "U" else dtype
        fill = np.nan if chunks else None
        variable = self.file.createVariable(name, kind, tuple(sizes), chunksizes=chunks, fill_value=fill)
        variable.setncatts(attrs)
        if chunks:
            variable.set_var_chunk_cache(size=1 << 22)  # the default would keep tens of megabytes for each variable
        return variable

    def close(self) -> None:
        if self.file.isopen():
            self.file.close()


class ZarrStore:
    """In format 2, which old and new readers open."""

    def __init__(self, path: Path) -> None:
        self.zarr = library("zarr", "zarr", Path("an output named .zarr"))
        self.group = self.zarr.open_group(path.absolute(), mode="w-", zarr_format=2)

    def create(
        self, name: str, sizes: Mapping[str, int], dtype: np.dtype, attrs: dict[str, Any], chunks: Sequence[int] | None
    ) -> Any:
        return self.group.create_array(
            name,
            shape=tuple(sizes.values()),
            dtype=dtype,
            chunks=tuple(chunks) if chunks else "auto",
            fill_value=np.nan if chunks else None,
            attributes={**attrs, "_ARRAY_DIMENSIONS": list(sizes)},
            config={"write_empty_chunks": not chunks},  # without a fill value, an absent chunk is undefined
        )

    def close(self) -> None:
        self.zarr.consolidate_metadata(self.group.store)


Store = NetcdfStore | ZarrStore
STORES: dict[str, type[Store]] = {".nc": NetcdfStore, ".nc4": NetcdfStore, ".zarr": ZarrStore}
