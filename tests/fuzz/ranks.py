"""The processes that run programs: a pool of gloo ranks, and a helper for plain torch."""

import ctypes
import faulthandler
import multiprocessing
import os
import re
import signal
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

import torch._dynamo  # noqa: F401  (imported once here, not in every forked rank)
import torch.distributed as dist
from program import MESHES
from torch.distributed.device_mesh import init_device_mesh

FORK = multiprocessing.get_context("fork")
PR_SET_PDEATHSIG = 1


def _start(target, *arguments):
    """Fork a process that ends with this one. Returns it, and our end of the pipe that is its first argument."""

    def main():
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        target(theirs, *arguments)

    ours, theirs = FORK.Pipe()
    process = FORK.Process(target=main, daemon=True)
    process.start()
    theirs.close()
    return process, ours


class Alone:
    """Calls functions in a helper process, since now and then a random program crashes torch itself."""

    def __init__(self):
        self.pipe = None

    @staticmethod
    def _serve(pipe):
        while True:
            function, arguments = pipe.recv()
            try:
                pipe.send(function(*arguments))
            except Exception:
                pipe.send(None)

    def __call__(self, function, *arguments):
        """The function's result, or None if it raises or crashes."""
        if not self.pipe:
            _, self.pipe = _start(self._serve)
        self.pipe.send((function, arguments))
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.pipe = None
            return None


alone = Alone()


class Pool:
    """Forked ranks that answer each program with `run(program, mesh)`. They are kept until `close`."""

    def __init__(self, size, run):
        self.size, self.run, self.processes, self.pipes = size, run, (), ()

    def _stack_file(self, rank):
        return Path(self.folder.name, f"stack.{rank}")

    def _serve(self, pipe, rank):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        faulthandler.register(signal.SIGUSR1, self._stack_file(rank).open("w"), all_threads=False)
        dist.init_process_group("gloo", init_method=f"file://{self.folder.name}/store", rank=rank, world_size=self.size)
        meshes = {name: init_device_mesh("cpu", shape) for name, shape in MESHES[self.size].items()}
        while True:
            program = pipe.recv()
            pipe.send(self.run(program, meshes[program.mesh]))

    def answers(self, program, seconds):
        """The answers that came in time, by rank. Once one has failed, the others get a moment to fail alike."""
        if not self.processes:
            self.folder = tempfile.TemporaryDirectory()
            self.processes, self.pipes = zip(*(_start(self._serve, rank) for rank in range(self.size)))
        for pipe in self.pipes:
            pipe.send(program)
        answers, waiting, deadline = {}, list(self.pipes), time.monotonic() + seconds
        while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    answer = pipe.recv()
                except (EOFError, ConnectionError):
                    answer = {"error": "the process died", "line": None}
                answers[self.pipes.index(pipe)] = answer
                if "error" in answer:
                    deadline = min(deadline, time.monotonic() + seconds / 10)
        return answers

    def stacks(self):
        """Each rank's innermost frames in the library, as comment lines."""
        for process in self.processes:
            os.kill(process.pid, signal.SIGUSR1)
        time.sleep(1)
        text = ""
        for rank in range(self.size):
            stack = self._stack_file(rank).read_text()
            frames = re.findall(r'domain_parallel/(?!comm/transport)(\S+)", line (\d+)', stack)[:7]
            text += f"\n#   rank {rank}: " + " < ".join(map(":".join, frames))
        return text

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes = ()
