"""The compiled part of the stand-in, and its counts of kernel launches and of waits for the device."""

import collections
import contextlib
import ctypes
import os
import sys
import threading

assert "torch" not in sys.modules, "torch looks for CUDA only once"
native = ctypes.CDLL(os.environ["STANDIN_LIBRARY"])
native.standin_launches.restype = ctypes.c_long

syncs = collections.Counter()  # by line, the ops for which the host would wait for the device
_inside, _offset = threading.local(), [0]


def launches():
    """The ops so far that would launch at least one kernel."""
    return native.standin_launches() - _offset[0]


@contextlib.contextmanager
def one_launch():
    """All that happens inside counts as one launch, without a sync."""
    before, _inside.depth = launches(), getattr(_inside, "depth", 0) + 1
    try:
        yield
    finally:
        _inside.depth -= 1
        _offset[0] += launches() - before - 1


def note_sync(what):
    frame = sys._getframe(2)
    while frame.f_back and "/site-packages/torch/" in frame.f_code.co_filename:
        frame = frame.f_back
    if not getattr(_inside, "depth", 0):
        syncs["/".join(frame.f_code.co_filename.split("/")[-2:]) + f":{frame.f_lineno} {what}"] += 1


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _from_kernel(name):
    note_sync(name.decode()[6:-1])


@contextlib.contextmanager
def counting_syncs():
    syncs.clear()
    native.standin_on_sync(_from_kernel)
    try:
        yield syncs
    finally:
        native.standin_on_sync(None)
