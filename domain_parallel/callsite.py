"""Which op a thread is in, and at which line of the user's code. It is read off the stack, so ops record nothing."""

from __future__ import annotations

import linecache
import os
import sys
import traceback
from types import FrameType
from typing import NamedTuple

_PACKAGE = __name__.partition(".")[0]
_USERS = (f"{_PACKAGE}.models", f"{_PACKAGE}.training")  # ordinary PyTorch, which counts as the user's code
_LIBRARIES = ("torch", "einops", "contextlib")  # other packages whose lines tell the user nothing
_DOORS = ("__torch_dispatch__", "__torch_function__")
_UNNAMED = (f"{_PACKAGE}.tools", __name__)  # these call the user's code, or watch it


def is_ours(module: str) -> bool:
    """Whether the module of this name is a part of the library."""
    return module.partition(".")[0] == _PACKAGE and not module.startswith(_USERS)


class CallSite(NamedTuple):
    op: str
    file: str
    line: int

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.op} at {self.place}" + (f": {self.source}" if self.source else "")


def _is_users(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    is_library = module.partition(".")[0] in _LIBRARIES or is_ours(module)
    return not is_library and frame.f_code.co_name not in _DOORS  # another's mode or subclass only passes ops on


def call_site(frame: FrameType | None = None) -> CallSite:
    """The op is the outermost aten op below the user's frame, or else the function that the user called."""
    frame, op, called = frame or sys._getframe(1), "", ""
    while frame.f_back and not _is_users(frame):
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if name == _DOORS[0] and "func" in frame.f_locals:
            op = str(frame.f_locals["func"]).removesuffix(".default")
        elif name == _DOORS[1] and "func" in frame.f_locals:
            called = getattr(frame.f_locals["func"], "__name__", called)
        elif (is_ours(module) or module.startswith("torch.distributed.")) and not module.startswith(_UNNAMED):
            called = name.removeprefix("run_")
        frame = frame.f_back
    return CallSite(op or called, frame.f_code.co_filename, frame.f_lineno)


def failing_line(error: BaseException) -> str:
    """The last line of the user's code that an exception came through."""
    lines = [
        CallSite("", frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if _is_users(frame)
    ]
    return f"at {lines[-1].place}: {lines[-1].source}" if lines else "outside the model's own code"
