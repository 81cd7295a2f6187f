"""Which checkpoint a run goes on from, and whether it may."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from ...data.statistics import Scaler, Statistics
from ...errors import UserError
from ...instantiation import literal
from ...runtime import job
from ..config.compose import completed
from ..config.schema import Config
from . import store
from .store import Checkpoint, Damaged, Record

# These may change when a run is resumed. Any other key may not, also one that is added later.
FREE = (
    "mesh.*",
    "run.*",
    "report.*",
    "forces.*",
    "callbacks",
    "data.limit_gb",
    "train.patience",
    "task.rollout",
    "task.members",
    "task.sampler_steps",
    "task.test_examples",
    "train.steps",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.shard_parameters",
    "train.activation_checkpointing",
    "train.accumulate",
    "train.profile",
    "train.tf32",
    "train.capture",
)


def as_json(value: object) -> Record:
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def describe(config: Config, sizes: Record) -> Record:
    """Describe what makes a run this run, as a checkpoint records it."""
    return as_json({"config": literal(config.as_dict()), "data": sizes})


def stored_statistics(statistics: Statistics) -> Record:
    return as_json(asdict(statistics))


def statistics_of(saved: Checkpoint) -> Statistics:
    stored = dict(saved.record["statistics"])
    for side in ("input", "target"):
        stored[side] = Scaler(**{name: np.array(values) for name, values in stored[side].items()})
    return Statistics(**stored)


def differences(old: object, new: object, free: Sequence[str] = (), key: str = "") -> Iterator[tuple[str, str, str]]:
    """Yield each dotted key whose value differs, with both values."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            yield from differences(old.get(name), new.get(name), free, f"{key}.{name}" if key else name)
    elif old != new and repr(old) != repr(new) and not any(fnmatchcase(key, pattern) for pattern in free):
        yield key, json.dumps(old, ensure_ascii=False), json.dumps(new, ensure_ascii=False)


def check_same_run(saved: Checkpoint, description: Record) -> None:
    for part, what in (("config", "other keys"), ("data", "other data")):
        stored = completed(saved.record[part]) if part == "config" else saved.record[part]
        changes = differences(stored, description[part], FREE)
        if lines := "".join(f"\n  {key} was {old}, and is now {new}" for key, old, new in changes):
            raise UserError(
                f"run.dir={saved.path.parents[1]} holds a run with {what}:{lines}\n"
                "Undo that to resume it, or give another run.dir."
            )


def newest(folder: Path, alone: bool = False) -> tuple[Checkpoint | None, list[Path]]:
    """Find the newest intact checkpoint, if there is any checkpoint, and the damaged ones after it.

    All ranks call this and share the reading, unless `alone`.
    """
    rank, size = (0, 1) if alone else (job.rank(), job.size())
    collect: Callable[..., list[Any]] = (lambda value: [value]) if alone else job.collect
    paths = [folder / name for name in collect([path.name for path in store.all_in(folder)])[0]]
    for path in paths:
        store.refuse_if_newer(path)
    damage: dict[Path, str] = {}
    for path in paths:
        try:
            saved, fault = Checkpoint(path, slice(rank, None, size)), None
        except Damaged as error:
            fault = str(error)
        if fault := next(filter(None, collect(fault)), None):
            damage[path] = fault
            continue
        if rank == 0:
            for later, fault in damage.items():
                print(f"warning: {later} is damaged ({fault}). Using {path.name} instead.", file=sys.stderr, flush=True)
        return saved, list(damage)
    if damage:
        lines = "".join(f"\n  {path.name}: {fault}" for path, fault in damage.items())
        raise UserError(
            f"every checkpoint in {folder} is damaged:{lines}\n"
            "Nothing was changed. Restore one from a backup, or give another run.dir."
        )
    return None, []


def best(newest: Checkpoint, alone: bool = False) -> Checkpoint:
    """Return the checkpoint with the lowest validation loss, or the newest if the run has no such."""
    step = newest.record.get("validation", {}).get("best_step")
    if step in (None, newest.step):
        return newest
    path, fault = newest.path.with_name(store.name_of(step)), None
    try:
        saved = Checkpoint(path, slice(None) if alone else slice(job.rank(), None, job.size()))
    except Damaged as error:
        fault = str(error)
    if fault := fault if alone else next(filter(None, job.collect(fault)), None):
        job.warn(f"the best checkpoint, {path}, is damaged or gone ({fault}). Using {newest.path.name} instead.")
        return newest
    return saved
