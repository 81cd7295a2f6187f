"""One run at a time in a folder. The system drops the lock when its process ends, however that happens."""

import contextlib
import errno
import fcntl
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from ..errors import UserError

NAME = ".domain-parallel.lock"
RELEASE = 1  # seconds for the ranks of a job that was just killed to go
VISIBLE = 10  # seconds for a network file system to show a new file on other nodes


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[str]:
    """Yields a text that is in the lock's file, and nowhere else."""
    path, deadline = folder / NAME, time.monotonic() + RELEASE
    while True:
        with open(path, "a+b", buffering=0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() < deadline:
                    time.sleep(0.05)
                    continue
                holder = path.read_text(errors="replace").partition("\n")[0]
                raise UserError(
                    f"run.dir={folder} is in use by another run ({holder}). Stop that one, or give another run.dir."
                ) from None
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
                print(f"warning: {folder} cannot be locked, so see that no other run uses it.", file=sys.stderr)
            if not (path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
                continue  # its last holder removed it meanwhile
            try:
                text = f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}\n"
                file.truncate(0)
                file.write(text.encode())
                os.fsync(file.fileno())
                yield text
            finally:
                with contextlib.suppress(OSError):
                    path.unlink()
            return


def is_visible(folder: Path, text: str) -> bool:
    """Whether this process sees the lock that another has taken. Over NFS, its holder would lose it by looking."""
    deadline = time.monotonic() + VISIBLE
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, ValueError):
            if (folder / NAME).read_text() == text:
                return True
        time.sleep(0.1)
    return False
