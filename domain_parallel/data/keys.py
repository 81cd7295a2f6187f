"""The `data` and `task` sections of a configuration, which the trainer declares and checks."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol, cast

from .grid.selection import Labels

# A stored configuration of release 0.1.0 lacks these.
ADDED: dict[str, object] = {
    **dict.fromkeys(["valid_path", "coarse_path", "time_step", "dataset", "cases", "surface", "graph"]),
    **dict.fromkeys(["forcings", "diagnostics", "conditions"], ()),
    **dict.fromkeys(["select", "split"], dict[str, object]()),
    **dict.fromkeys(["shuffle_split", "area_weights"], False),
}


class PdeKeys(Protocol):
    grid: tuple[int, ...]
    channels: int | tuple[int, int] | None
    samples: int
    points: int


class DataKeys(Protocol):
    path: str | None
    valid_path: str | None
    coarse_path: str | None
    test_path: str | None
    inputs: tuple[str, ...]
    targets: tuple[str, ...]
    forcings: tuple[str, ...]
    diagnostics: tuple[str, ...]
    conditions: tuple[str, ...]
    positions: str | tuple[str, ...] | None
    cases: str | None
    surface: str | None
    area_weights: bool | str
    graph: Literal["cells", "neighbors"] | None
    axes: str | dict[str, str] | None
    join: Literal["time", "samples"] | None
    time_step: str | int | float | None
    shuffle_split: bool
    coarsen: int
    periodic: tuple[int | str, ...]
    latitude_weights: bool
    limit_gb: float

    @property
    def select(self) -> Mapping[str, Labels]: ...

    @property
    def split(self) -> Mapping[Any, Any]: ...

    @property
    def dataset(self) -> Mapping[str, Any] | None: ...

    @property
    def pde(self) -> PdeKeys: ...


class TaskKeys(Protocol):
    history: int | None


class _Completed:
    def __init__(self, keys: DataKeys) -> None:
        self._keys = keys

    def __getattr__(self, name: str) -> object:
        return getattr(self._keys, name, ADDED[name]) if name in ADDED else getattr(self._keys, name)


def completed(keys: DataKeys) -> DataKeys:
    return cast(DataKeys, _Completed(keys))
