"""One checkpoint on disk: torch.distributed.checkpoint's files, a record in JSON, and the checksums of them all.

Reading runs no code from any of them. docs/command/jobs.md describes the format.
"""

import dataclasses
import enum
import hashlib
import io
import json
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata

from ...errors import UserError
from ...runtime.signals import Stopped

FORMAT_VERSION = 1
RECORD, SUMS, INDEX = "checkpoint.json", "SHA256SUMS", ".metadata"

State = dict[str, Any]  # flat, with dotted names
Record = dict[str, Any]  # in JSON's types


class Damaged(Exception):
    """A checkpoint is not as it was written."""


def name_of(step: int) -> str:
    return f"step-{step:08d}"


def all_in(folder: Path) -> list[Path]:
    """List the checkpoints in a folder, the newest first."""
    paths = [path for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]{8,}", path.name)]
    return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")), reverse=True)


def checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_plain(value: object) -> bool:
    """Whether it could be read back from a checkpoint."""
    try:
        torch.save(value, buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True


def refuse_if_newer(path: Path) -> None:
    """Refuse a checkpoint of a later format. Call it before checking the sums, which that may keep elsewhere."""
    try:
        version = json.loads((path / RECORD).read_bytes())["format_version"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return  # damage, which matters only if this checkpoint is needed
    if type(version) is int and version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, but this domain-parallel reads version {FORMAT_VERSION}. "
            "Upgrade it, or give another run.dir."
        )


class _IndexUnpickler(pickle.Unpickler):
    """Builds the plain records of which torch's index consists, and nothing else."""

    OTHERS = (
        ("torch", "Size"),
        ("torch.serialization", "_get_layout"),
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    )

    def find_class(self, module: str, name: str) -> object:
        if (module, name) in self.OTHERS:
            return super().find_class(module, name)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        found = vars(metadata).get(name)
        is_record = dataclasses.is_dataclass(found) or isinstance(found, enum.EnumType)
        if is_record and module == found.__module__ == metadata.__name__:
            return found
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is not part of a checkpoint")


class _Reader(dcp.FileSystemReader):
    def __init__(self, path: Path, index: dcp.Metadata) -> None:
        super().__init__(path)
        self._index = index

    def read_metadata(self, *args: object, **kwargs: object) -> dcp.Metadata:
        return self._index


class _Planner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        """Read a module's extra state. Torch reads tensors with `weights_only`, but not this."""
        self.original_state_dict[read_item.dest_index.fqn] = torch.load(value, weights_only=True)


class Checkpoint:
    def __init__(self, path: Path, share: slice = slice(None)) -> None:
        """Raise `Damaged` unless the record, the index and this `share` of the other files are intact."""
        self.path = path
        try:
            lines = (path / SUMS).read_text(encoding="ascii").splitlines()
            sums = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
            self._verify([RECORD, INDEX], sums)
            self.record: Record = json.loads((path / RECORD).read_bytes())
            self.step: int = self.record["step"]
            if (self.record["format_version"], name_of(self.step)) != (FORMAT_VERSION, path.name):
                raise Damaged(f"its {RECORD} is that of another checkpoint")
            self._index: dcp.Metadata = _IndexUnpickler(io.BytesIO((path / INDEX).read_bytes())).load()
            self.entries = self._index.state_dict_metadata
            self._verify(sorted({place.relative_path for place in self._index.storage_data.values()})[share], sums)
        except OSError as error:
            raise Damaged(f"{Path(error.filename or path).name}: {error.strerror}") from error
        except Damaged:
            raise
        except Exception as error:  # unpickling may raise anything
            raise Damaged(f"it cannot be understood: {error}") from error

    def _verify(self, names: list[str], sums: dict[str, str]) -> None:
        for name in names:
            if name != Path(name).name or sums.get(name) != checksum(self.path / name):
                raise Damaged(f"{name} does not match its checksum")

    def read_into(self, state: State) -> None:
        """Fill this rank's pieces, however they were cut when saved. Nothing is sent."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")  # its remark on no_dist
                planner = _Planner(flatten_state_dict=False, flatten_sharded_tensors=False)
                dcp.load(state, storage_reader=_Reader(self.path, self._index), planner=planner, no_dist=True)
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            if isinstance(cause, Stopped):
                raise cause from None
            reason = "it holds more than plain values" if isinstance(cause, pickle.UnpicklingError) else cause
            raise UserError(f"cannot load the checkpoint {self.path}: {reason}") from error

    def read_whole(self, prefix: str) -> State:
        """Read the entries whose names begin with `prefix`, without it, as plain tensors on the CPU."""
        state = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype)
            if isinstance(entry, dcp.TensorStorageMetadata)
            else None
            for key, entry in self.entries.items()
            if key.startswith(prefix)
        }
        self.read_into(state)
        return {key.removeprefix(prefix): value for key, value in state.items()}
