"""Builds the stand-in for CUDA devices. As a script it runs Python on it: standin_build.py DEVICES ARGUMENTS..."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


class Unavailable(Exception):
    """Says why the stand-in cannot be had on this machine."""


def library():
    """The compiled part, built on first use and kept in the Python environment."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if sys.platform != "linux" or not shutil.which("g++"):
        raise Unavailable("the stand-in for CUDA needs Linux and g++")
    if list(torch.glob("lib/libtorch_cuda*")) or list(torch.glob("lib/libtorch_hip*")):
        raise Unavailable("the stand-in for CUDA needs the CPU build of torch")
    source = HERE / "device.cpp"
    digest = hashlib.sha256(source.read_bytes() + importlib.metadata.version("torch").encode()).hexdigest()[:16]
    built = Path(sys.prefix, "standin", f"{digest}.so")
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", f"-I{torch}/include", source, "-o", partial]
        command += [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
        compiler = subprocess.run(command, capture_output=True, text=True)
        if compiler.returncode:
            raise Unavailable(f"g++ cannot build the stand-in for CUDA:\n{compiler.stderr[-2000:]}")
        partial.rename(built)
    return built


def environment(devices):
    """The variables that give a new Python process so many devices."""
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    return {"STANDIN_DEVICES": str(devices), "STANDIN_LIBRARY": str(library()), "PYTHONPATH": path}


if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[2:]], os.environ | environment(sys.argv[1]))
