"""Writing that outlasts a kill or a power cut, and that says why it failed."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import UserError


@contextlib.contextmanager
def writing(what: object, advice: str = "") -> Iterator[None]:
    """Turn the system's refusal to write into a `UserError`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError):  # torch.save hides a full disk behind an error of its own
            cause = cause.__context__
        if not isinstance(cause, OSError):
            raise
        raise UserError(f"cannot write {what}: {cause.strerror or cause}.{advice}") from error


def sync(path: Path) -> None:
    """Flush a file, or the names in a folder, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot do it for a folder
            raise
    finally:
        os.close(descriptor)


def replace(path: Path, content: bytes | Callable[[BinaryIO], object]) -> None:
    """Store the bytes, or what a function writes, whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            content(file) if callable(content) else file.write(content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
