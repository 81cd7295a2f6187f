"""Gives the CPU build of torch devices of type "cuda". `sitecustomize` imports it before torch.

Values are real. Not modelled: asynchrony and streams, NCCL itself (gloo carries its messages), memory, atomics,
TF32, and the limits of CUDA kernels other than those in `standin_kernels`.
"""

from standin_counts import native, note_sync, one_launch  # isort: skip

import contextlib
import functools
import os
import warnings

import standin_kernels
import torch
import torch._dynamo  # before torch.cuda is patched
import torch.distributed as dist
import torch.distributed.fsdp
from torch.utils._pytree import tree_leaves

COUNT = int(os.environ["STANDIN_DEVICES"])

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    _stderr, _nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(_nowhere, 2)  # torch remarks that c10d's kernels are replaced
    native.standin_install("".join(f",aten::{name}," for name in standin_kernels.KERNELS).encode())
    os.dup2(_stderr, 2), os.close(_stderr), os.close(_nowhere)
_library = torch.library.Library("aten", "IMPL")
for _name, _function in standin_kernels.KERNELS.items():
    _library.impl(_name, _function, "CUDA")

torch.backends.cuda.can_use_flash_attention = standin_kernels.can_use_flash
torch.backends.cuda.can_use_cudnn_attention = standin_kernels.can_use_cudnn


def _by_cells(layer):
    """There is no cuDNN here, so a recurrent layer on plain tensors is a loop over cells."""

    def run(x, *args):
        with torch.backends.cudnn.flags(enabled=False) if type(x) is torch.Tensor else contextlib.nullcontext():
            return layer(x, *args)

    return run


for _name in ("gru", "rnn_tanh", "rnn_relu"):
    setattr(torch._VF, _name, _by_cells(getattr(torch, _name)))


# torch.cuda


def _index(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return native.standin_device() if index is None else index


def _set_device(device):
    if not 0 <= _index(device) < COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    native.standin_set_device(_index(device))


def _exchange(index):
    before = native.standin_device()
    if index >= 0:
        _set_device(index)
    return before


class Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, "cuda")


class Generator:
    """A seed and an offset, as CUDA's has. Torch's own kernels draw from the CPU's generator here."""

    device = torch.device("cuda")

    def __init__(self):
        self.manual_seed(0)

    def manual_seed(self, seed):
        self._seed, self._offset = seed % 2**63, 0

    def initial_seed(self):
        return self._seed

    def get_offset(self):
        return self._offset

    def set_offset(self, offset):
        assert offset % 4 == 0, "offset must be a multiple of 4"
        self._offset = offset

    def get_state(self):
        return torch.tensor([self._seed, self._offset], device="cpu").view(torch.uint8)

    def set_state(self, state):
        self._seed, self._offset = state.view(torch.int64).tolist()


_generator = Generator()
vars(torch.cuda).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _initialized=True,
    _lazy_init=lambda: None,
    device_count=lambda: COUNT,
    current_device=lambda: native.standin_device(),
    set_device=_set_device,
    _exchange_device=_exchange,
    _maybe_exchange_device=lambda index: _exchange(index),  # dynamo wants two functions
    synchronize=lambda device=None: note_sync("synchronize"),
    is_bf16_supported=lambda *_, **__: True,
    is_current_stream_capturing=lambda: False,
    empty_cache=lambda: None,
    mem_get_info=lambda device=None: (80 << 30, 80 << 30),
    get_device_capability=lambda device=None: (9, 0),
    default_generators=(_generator,) * COUNT,
    get_rng_state=lambda device=None: _generator.get_state(),
    set_rng_state=lambda state, device=None: _generator.set_state(state),
    manual_seed=_generator.manual_seed,
    manual_seed_all=_generator.manual_seed,
    Stream=Stream,
    Event=torch.Event,
    current_stream=Stream,
    stream=lambda stream: contextlib.nullcontext(),
)

# torch.distributed: gloo stands in for NCCL

_init, _backend, _asked = dist.init_process_group, dist.get_backend, ["gloo"]


def init_process_group(backend=None, *args, **kwargs):
    _asked[:] = [backend or "undefined"]
    return _init("fake" if backend == "fake" else "gloo", *args, **kwargs)


def _needing_a_backend(function):
    """A group with NCCL alone carries nothing that is on the CPU."""

    @functools.wraps(function)
    def checked(*args, **kwargs):
        on_cpu = any(isinstance(leaf, torch.Tensor) and leaf.is_cpu for leaf in tree_leaves(args))
        if on_cpu and _asked[0] in ("nccl", "undefined"):
            raise RuntimeError("No backend type associated with device type cpu")
        return function(*args, **kwargs)

    return checked


dist.init_process_group = init_process_group
dist.get_backend = lambda group=None: _asked[0] if group is None else _backend(group)
torch.distributed.device_mesh.get_backend = lambda group=None: _asked[0]
dist.batch_isend_irecv = one_launch()(dist.batch_isend_irecv)  # NCCL runs a batch as one kernel
for _name in ("all_reduce", "all_gather_single", "reduce_scatter_single", "all_to_all_single", "broadcast"):
    setattr(dist, _name, _needing_a_backend(getattr(dist, _name)))
for _name in ("send", "recv"):
    setattr(dist.ProcessGroup, _name, _needing_a_backend(getattr(dist.ProcessGroup, _name)))
