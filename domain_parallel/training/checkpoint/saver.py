"""Writes checkpoints in the background, each rank its own pieces, and keeps the last few."""

import contextlib
import io
import json
import shutil
import threading
import uuid
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import WriteItemType

from ...errors import UserError
from ...runtime import job
from ...runtime.signals import Stopped
from .. import disk
from . import store
from .store import State

PATIENCE = 10  # seconds that a failing run gives a checkpoint that is under way


class Snapshot(dcp.DefaultSavePlanner):
    """A copy on the CPU of what this rank has to write, so that training can go on."""

    def __init__(self, state: State) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        super().set_up_planner(state)
        plan = super().create_local_plan()
        # What is not cut is the same on all ranks.
        items = [item for item in plan.items if item.type is WriteItemType.SHARD or job.rank() == 0]
        self.plan = replace(plan, items=items)
        self.pieces: dict[MetadataIndex, Any] = {}
        for item in items:
            piece = super().resolve_data(item)
            self.pieces[item.index] = piece.detach().to("cpu", copy=True) if isinstance(piece, torch.Tensor) else piece

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        self.is_coordinator = is_coordinator

    def create_local_plan(self) -> dcp.SavePlan:
        return self.plan

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor | io.BytesIO:
        return self.pieces[write_item.index]


class Writer(dcp.FileSystemWriter):
    """Notes the checksums of this rank's files."""

    def __init__(self, path: Path, what: str) -> None:
        super().__init__(path, sync_files=True, per_thread_copy_ahead=0)
        self.what = what
        self.sums: dict[str, str] = {}

    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # without the folder's path, for which the index would need one more class

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        with disk.writing(self.what):
            written = super().write_data(plan, planner)
            for name in {result.storage_data.relative_path for result in written.wait()}:
                self.sums[name] = store.checksum(Path(self.path, name))
        return written


class Saver:
    """All ranks make the same calls. A checkpoint gets its name only when every rank's files are on the disk."""

    def __init__(self, folder: Path, keep: int, record: dict[str, Any], along: Sequence[Path] = ()) -> None:
        """`record` goes into every checkpoint, and none appears before the files `along` are on the disk too."""
        self.folder, self.keep, self.record, self.along = folder, keep, record, along
        self._group = job.background_group()
        self._pending: Future[None] | None = None
        self._tag = job.collect(uuid.uuid4().hex[:8])[0]  # a rank of an earlier job may still be writing

    def __enter__(self) -> "Saver":
        if job.rank() == 0:
            for leftover in self.folder.glob(".step-*.partial"):
                shutil.rmtree(leftover, ignore_errors=True)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._pending and kind is not Stopped:
            with contextlib.suppress(TimeoutError):
                self._pending.exception(PATIENCE)

    def check(self) -> None:
        """Raises what went wrong with the last checkpoint, if that is known by now."""
        if self._pending and self._pending.done():
            self._pending.result()

    def wait(self) -> None:
        """Returns when the last checkpoint is complete, or raises on all ranks."""
        if self._pending:
            self._pending.result()

    def save(self, step: int, state: State, finite: Collection[str] = ()) -> None:
        """Starts a checkpoint, which is refused unless the entries named in `finite` are finite."""
        self.wait()
        snapshot, pending = Snapshot(state), Future[None]()

        def work() -> None:
            try:
                self._write(step, snapshot, finite)
                pending.set_result(None)
            except BaseException as error:
                pending.set_exception(error)

        self._pending = pending
        threading.Thread(target=work, name="checkpoint", daemon=True).start()

    def _write(self, step: int, snapshot: Snapshot, finite: Collection[str]) -> None:
        path = self.folder / store.name_of(step)
        partial, what = self._hidden(path), f"the checkpoint {path}"
        pieces = (piece for index, piece in snapshot.pieces.items() if index.fqn in finite)
        if not all(job.collect(all(piece.isfinite().all() for piece in pieces), self._group)):
            raise UserError(f"the weights are not finite after step {step}. Try a lower optimizer.lr.")
        writer, failure = Writer(partial, what), job.HeldError()
        with failure.held(), disk.writing(what):
            try:
                dcp.save({}, storage_writer=writer, planner=snapshot, process_group=self._group)
            except dcp.CheckpointException as error:  # on all ranks
                raise next(iter(error.failures.values()))[0] from None
        snapshot.pieces.clear()
        sums = {name: digest for own in job.collect(writer.sums, self._group) for name, digest in own.items()}
        if job.rank() == 0:
            with failure.held(), disk.writing(what):
                if not failure.error:
                    self._commit(step, partial, path, sums)
            shutil.rmtree(partial, ignore_errors=True)
        if message := job.collect(failure.error and str(failure.error), self._group)[0]:
            raise UserError(f"{message} Earlier checkpoints are intact, and the same command resumes.")

    def _commit(self, step: int, partial: Path, path: Path, sums: dict[str, str]) -> None:
        record = {"format_version": store.FORMAT_VERSION, "step": step, **self.record}
        disk.replace(partial / store.RECORD, json.dumps(record, indent=2).encode() + b"\n")
        sums |= {name: store.checksum(partial / name) for name in (store.RECORD, store.INDEX)}
        disk.replace(partial / store.SUMS, "".join(f"{sums[name]}  {name}\n" for name in sorted(sums)).encode())
        for other in (partial, *self.along):
            disk.sync(other)
        partial.rename(path)
        disk.sync(self.folder)
        for old in store.all_in(self.folder)[self.keep :]:
            # Renamed first, so that a kill leaves no half of a checkpoint under its name.
            shutil.rmtree(old.rename(self._hidden(old)), ignore_errors=True)

    def _hidden(self, path: Path) -> Path:
        return path.with_name(f".{path.name}.{self._tag}.partial")
