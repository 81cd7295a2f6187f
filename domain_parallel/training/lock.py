"""One run at a time in a folder. The system drops the lock when its process ends, however that happens."""

import contextlib
import errno
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from ..errors import UserError

NAME = ".domain-parallel.lock"
RELEASE = 1  # seconds for the ranks of a job that was just killed to go
VISIBLE = 10  # seconds for a network file system to show a new file on other nodes


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[str]:
    """Hold the folder's lock, and yield a text that is in its file and nowhere else."""
    path, text = folder / NAME, f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}\n"

    def sign(descriptor: int) -> None:
        os.ftruncate(descriptor, os.write(descriptor, text.encode()))
        os.fsync(descriptor)

    lock = filelock.FileLock(path, RELEASE, on_acquired=sign)
    try:
        lock.acquire()
    except filelock.Timeout:
        holder = path.read_text(errors="replace").partition("\n")[0]
        raise UserError(
            f"run.dir={folder} is in use by another run ({holder}). Stop that one, or give another run.dir."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        print(f"warning: {folder} cannot be locked, so see that no other run uses it.", file=sys.stderr)
        path.write_text(text)
    try:
        yield text
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
        lock.release()


def is_visible(folder: Path, text: str) -> bool:
    """Whether this process sees the lock that another has taken. Over NFS, its holder would lose it by looking."""
    deadline = time.monotonic() + VISIBLE
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, ValueError):
            if (folder / NAME).read_text() == text:
                return True
        time.sleep(0.1)
    return False
