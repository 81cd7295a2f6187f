"""Writes checkpoints in the background, each rank its own pieces, and keeps the last few."""

import concurrent.futures
import functools
import io
import json
import shutil
import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.planner import WriteItemType

from ...errors import UserError
from ...runtime import job
from ...runtime.signals import Stopped
from .. import disk
from . import store
from .store import State

PATIENCE = 10  # seconds that a failing run gives a checkpoint that is under way
INTACT = " Earlier checkpoints are intact, and the same command resumes."

Sums = dict[str, str]  # checksums, by the files' names


class Snapshot(dcp.DefaultSavePlanner):
    """A copy on the CPU of what this rank has to write. Torch's staging would copy uncut weights on every rank."""

    def __init__(self, step: int, state: State, finite: Collection[str]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        super().set_up_planner(state)
        plan = super().create_local_plan()
        items = [item for item in plan.items if item.type is WriteItemType.SHARD or job.rank() == 0]
        self.plan, self.step, self.finite, self.pieces = replace(plan, items=items), step, finite, {}
        for item in items:
            piece = super().resolve_data(item)
            self.pieces[item.index] = piece.detach().to("cpu", copy=True) if isinstance(piece, torch.Tensor) else piece

    def set_up_planner(self, state_dict: State, storage_meta: object = None, is_coordinator: bool = False) -> None:
        self.is_coordinator = is_coordinator

    def create_local_plan(self) -> dcp.SavePlan:
        return self.plan

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor | io.BytesIO:
        piece = self.pieces.pop(write_item.index)
        if write_item.index.fqn in self.finite and not cast(torch.Tensor, piece).isfinite().all():
            raise UserError(f"the weights are not finite after step {self.step}. Try a lower optimizer.lr.")
        return piece


class Writer(dcp.FileSystemWriter):
    """Adds each rank's checksums to the results that torch gathers, and hands them all to `commit` on rank 0."""

    def __init__(self, path: Path, what: str, commit: Callable[[Sums], None]) -> None:
        super().__init__(path, sync_files=True, per_thread_copy_ahead=0)
        self.what, self.commit = what, commit

    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # without the folder's path, for which the index would need one more class

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[Any]:
        with disk.writing(self.what, INTACT):  # here, since an error loses its cause on the way to other ranks
            written = super().write_data(plan, planner)
            names = {result.storage_data.relative_path for result in written.wait()}
            sums = {name: store.checksum(Path(self.path, name)) for name in names}
        return written.then(lambda done: (done.value(), sums))

    def finish(self, metadata: dcp.Metadata, results: list[Any]) -> None:
        super().finish(metadata, [written for written, _ in results])
        self.commit({name: digest for _, sums in results for name, digest in sums.items()})


class Saver:
    """All ranks make the same calls. A checkpoint gets its name only when every rank's files are on the disk."""

    def __init__(self, folder: Path, keep: int, record: store.Record, along: Sequence[Path] = ()) -> None:
        """`record` goes into every checkpoint, and none appears before the files `along` are on the disk too."""
        self.folder, self.keep, self.record, self.along = folder, keep, record, along
        self._group = job.background_group()
        self._pending: concurrent.futures.Future[object] | None = None
        self._tag = job.collect(uuid.uuid4().hex[:8])[0]  # a rank of an earlier job may still be writing

    def __enter__(self) -> Self:
        self._remove_partial()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._pending and kind is not Stopped and concurrent.futures.wait([self._pending], PATIENCE).done:
            self._remove_partial()

    def save(
        self, step: int, state: State, finite: Collection[str] = (), validation: store.Record | None = None
    ) -> None:
        """Start a checkpoint, which is refused unless the entries named in `finite` are finite.

        It records how `validation` stands, and the best checkpoint by that is kept beside the newest ones.
        """
        self.wait()
        self.record = {**self.record, "validation": validation} if validation else self.record
        path = self.folder / store.name_of(step)
        writer = Writer(self._hidden(path), f"the checkpoint {path}", functools.partial(self._commit, step, path))
        future = dcp.async_save(
            {}, storage_writer=writer, planner=Snapshot(step, state, finite), process_group=self._group
        )
        self._pending, self._what = cast(concurrent.futures.Future[object], future), writer.what

    def check(self) -> None:
        """Raise what went wrong with the last checkpoint, if that is known by now."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Return when the last checkpoint is complete, or raise on all ranks."""
        try:
            if self._pending:
                self._pending.result()
        except dcp.CheckpointException as error:
            with disk.writing(self._what, INTACT):
                raise next(iter(error.failures.values()))[0] from None

    def _remove_partial(self) -> None:
        if job.rank() == 0:
            for leftover in self.folder.glob(".step-*.partial"):
                shutil.rmtree(leftover, ignore_errors=True)

    def _commit(self, step: int, path: Path, sums: Sums) -> None:
        partial, record = self._hidden(path), {"format_version": store.FORMAT_VERSION, "step": step, **self.record}
        disk.replace(partial / store.RECORD, json.dumps(record, indent=2).encode() + b"\n")
        sums |= {name: store.checksum(partial / name) for name in (store.RECORD, store.INDEX)}
        disk.replace(partial / store.SUMS, "".join(f"{sums[name]}  {name}\n" for name in sorted(sums)).encode())
        for other in (partial, *self.along):
            disk.sync(other)
        partial.rename(path)
        disk.sync(self.folder)
        best = store.name_of(self.record.get("validation", {}).get("best_step") or 0)
        for old in (old for old in store.all_in(self.folder)[self.keep :] if old.name != best):
            # Renamed first, so that a kill leaves no half of a checkpoint under its name.
            shutil.rmtree(old.rename(self._hidden(old)), ignore_errors=True)

    def _hidden(self, path: Path) -> Path:
        return path.with_name(f".{path.name}.{self._tag}.partial")
