"""New files that appear only when they are complete. Only rank 0 touches them, so no disk need be shared."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ...errors import UserError
from ...runtime import job
from .arrays import FILE_LOCK, reason

T = TypeVar("T")


class Output:
    """A context manager, which all ranks enter and call alike. The `files` appear when it is left without an error.

    Until then they lie in the hidden `folder`, and those that are open are in `opened`. Messages speak of `path`.
    """

    def __init__(self, path: Path, files: Sequence[Path]) -> None:
        self.path, self.files, self.opened, self._cleanup = path, files, ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        try:
            with job.together(), self._writing():
                if job.rank() == 0:
                    self._check_free()
                    self.files[0].parent.mkdir(parents=True, exist_ok=True)
                    self.folder = Path(tempfile.mkdtemp(".partial", ".predictions.", self.files[0].parent))
                    self._cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
                    self._cleanup.push(self.opened)
                    self.begin()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def begin(self) -> None:
        """On rank 0, write what does not come from the ranks."""

    def write_alone(self, write: Callable[[Path], object]) -> None:
        """Let rank 0 write the one file, at the path that `write` is given."""
        with job.together(), self._writing():
            if job.rank() == 0:
                write(self.folder / self.path.name)

    def gather(self, values: np.ndarray, note: T, write: Callable[[np.ndarray, T], None]) -> None:
        """On rank 0, call `write` with each rank's values and note. It holds one array at a time, and skips empty ones.

        An error is raised on all ranks, once none is left waiting to send.
        """
        values = np.require(values, requirements=["C", "W"])
        entries, problem = job.collect((values.shape, values.dtype, note)), job.HeldError()
        if job.rank() == 0:
            for rank, (shape, dtype, its_note) in enumerate(entries):
                piece = np.empty(shape, dtype) if rank else values
                if rank and piece.size:
                    dist.recv(torch.from_numpy(piece), rank)  # by gloo, which a job keeps beside NCCL
                if piece.size and not problem.error:
                    with problem.held(), self._writing():
                        write(piece, its_note)
                del piece  # before the next one is made
        elif values.size:
            dist.send(torch.from_numpy(values), 0)
        problem.settle()

    def __exit__(
        self, failure: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if not failure:  # otherwise no message is sent: the other ranks may be gone
                with job.together(), self._writing():
                    if job.rank() == 0:
                        self.opened.close()
                        self._check_free()
                        for file in self.files:
                            (self.folder / file.name).rename(file)
        finally:
            with FILE_LOCK, suppress(Exception):  # what stopped the writing may well stop the closing too
                self._cleanup.__exit__(failure, error, trace)

    def _check_free(self) -> None:
        for file in filter(os.path.lexists, self.files):
            raise UserError(f"{file} already exists. Give another output, or remove this one.")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with FILE_LOCK:
                yield
        except UserError:
            raise
        except Exception as error:  # the libraries follow no common type
            cause = getattr(error, "strerror", None) or reason(error)
            raise UserError(f"cannot write {self.path}: {cause}. Check the folder and its free space.") from error
