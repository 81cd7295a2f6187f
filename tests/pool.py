"""Real ranks that live for the whole test run."""

import datetime
import importlib
import inspect
import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import machine
import nccl_rules
import pytest
import torch
import torch.distributed as dist

from domain_parallel import errors
from domain_parallel.autograd import agreement
from domain_parallel.comm import transport
from domain_parallel.comm.mesh import known_meshes
from domain_parallel.dispatch import saved_specs


def _reset():
    """Forget what earlier jobs have left in the process, so that tests pass in any order."""
    torch.manual_seed(0)
    errors._warned.clear()
    agreement.forget()
    saved_specs.state.ranks = frozenset()
    for mesh in known_meshes():
        mesh.latest_cuts.clear()


def _serve(rank, size, store, pipe, seconds, joins):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=seconds)
    backend = machine.backend_for(rank, size)
    if joins:
        dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size, timeout=timeout)
    else:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    transport.current = checked = nccl_rules.Checked()
    while True:
        function, args = pipe.recv()
        try:
            _reset()
            with machine.tensors_on_device():
                result = function(*args)
            pipe.send((True, (result, checked.take())))
        except BaseException:
            pipe.send((False, f"rank {rank}:\n{traceback.format_exc()}"))


class Pool:
    """Starts its ranks on first use, and again after a failure has left them out of step.

    Unless it `joins` them in a process group, they have only the numbers that torchrun would give them.
    A job may take `seconds`, and a rank waits for another for `patience`.
    """

    def __init__(self, size, seconds=120, joins=True, patience=None):
        self.patience = patience or seconds
        self.size, self.seconds, self.joins, self.pipes, self.processes = size, seconds, joins, [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "domain_parallel", "pytest"])
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            args = (rank, self.size, f"{self.folder.name}/store", theirs, self.patience, self.joins)
            self.processes.append(context.Process(target=_serve, args=args, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def run(self, function, *args):
        """Call a module-level function on every rank. Returns the results in the order of the ranks."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, args))
        results, deadline = {}, time.monotonic() + self.seconds
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            try:
                passed, result = ready[0].recv() if ready else (False, f"no answer in {self.seconds} s")
            except (EOFError, ConnectionError):
                passed, result = False, "a rank died"
            if not passed:
                self.close()
                pytest.fail(result, pytrace=False)
            results[ready[0]] = result
        nccl_rules.replay([results[pipe][1] for pipe in self.pipes])
        return [results[pipe][0] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.pipes, self.processes = [], []


def on_ranks(function):
    """Makes a test of a function that every rank of the pool runs. It may be parametrized, and takes no fixtures."""
    names = list(inspect.signature(function).parameters)

    def test(ranks, **arguments):
        ranks.run(_call_original, function.__module__, function.__name__, arguments)

    test.original, test.pytestmark = function, getattr(function, "pytestmark", [])
    test.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("ranks", *names)]
    )
    return test


def _call_original(module, name, arguments):
    getattr(importlib.import_module(module), name).original(**arguments)
