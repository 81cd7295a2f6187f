"""The device that the pool's ranks compute on. `pytest --device` chooses it, and tells new processes by a variable."""

import contextlib
import os
import sys
import warnings

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from domain_parallel._torch import patches

VARIABLE = "TEST_DEVICE"
KINDS = {
    "cpu": "CPUs, over gloo",
    "standin": "the stand-in for CUDA, in tests/standin",
    "cuda": "real GPUs: over NCCL with one for each rank, and otherwise shared, over gloo",
    "cuda-nccl": "real GPUs, over NCCL even if they are shared: each rank then poses as a machine of its own",
}


def kind():
    return os.environ.get(VARIABLE, "cpu")


def device():
    return "cpu" if kind() == "cpu" else "cuda"


def has_nccl_for(ranks):
    """Whether the messages of so many ranks stay on the devices."""
    return kind() in ("standin", "cuda-nccl") or (kind() == "cuda" and torch.cuda.device_count() >= ranks)


@contextlib.contextmanager
def syncs():
    """Gives a list that, after the block, names each place where the host waited for the device or copied to it."""
    found = []
    if kind() == "standin":
        from standin_counts import counting_syncs

        with counting_syncs() as counts:
            yield found
        found += counts.elements()
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found += [f"{w.filename}:{w.lineno}" for w in caught if "synchronizing CUDA operation" in str(w.message)]


def backend_for(rank, size):
    """Picks this rank's GPU, and returns the backend for `init_process_group`."""
    if kind() == "cpu":
        return "gloo"
    torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.backends.cudnn.allow_tf32 = False  # the tests' tolerances are float32's
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    if torch.cuda.device_count() < size and kind() != "cuda-nccl":
        return "cpu:gloo,cuda:gloo"
    if torch.cuda.device_count() < size:
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return "cpu:gloo,cuda:nccl"


class _TensorsOnDevice(TorchFunctionMode):
    """Like `with torch.device("cuda")`, but not for the library, in which a forgotten `device=` must show."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func in (torch.Tensor.numpy, torch.Tensor.__array__) and _is_the_tests_own(sys._getframe(1)):
            args = args[0].cpu(), *args[1:]
        is_open = func in _device_constructors() and not kwargs.get("device")
        if is_open and _is_the_tests_own(sys._getframe(1)) and not _copies_a_tensor(func, args):
            kwargs = {**kwargs, "device": "cuda"}
        return func(*args, **kwargs)


def _copies_a_tensor(func, args):
    return func in (torch.as_tensor, torch.asarray, torch.tensor) and isinstance(args[0], torch.Tensor)


def _is_the_tests_own(frame):
    """Whether a test makes the tensor, itself or by building a model."""
    while frame.f_code.co_name in ("__torch_function__", "handle_torch_function", "__array__"):
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    if module.startswith(("domain_parallel.models", "torch.nn.modules")):
        return frame.f_code.co_name == "__init__"
    return not module.startswith(("domain_parallel", "torch."))


def tensors_on_device():
    """In this block, the tensors and models that tests make are on the device, so one test serves every device."""
    if kind() == "cpu":
        return contextlib.nullcontext()
    patches.ignore_mode_in_dynamo(_TensorsOnDevice)
    return _TensorsOnDevice()
