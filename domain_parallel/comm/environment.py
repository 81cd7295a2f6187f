"""What the launcher and the user tell a rank through environment variables."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from datetime import timedelta

TIMEOUT_VARIABLE = "DOMAIN_PARALLEL_TIMEOUT"
DEVICE_VARIABLE = "DOMAIN_PARALLEL_DEVICE"
COMPARE_VARIABLE = "DOMAIN_PARALLEL_COMPARE"

FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers a batch script and an interactive shell from here on
FIRST_PORT, PORTS = 20000, 10000  # below the range from which Linux takes ports for outgoing connections


@functools.cache
def timeout() -> timedelta | None:
    """How long a rank waits for a message, if the user has said so. Otherwise the process group decides."""
    if not (text := os.environ.get(TIMEOUT_VARIABLE)):
        return None
    with contextlib.suppress(ValueError, OverflowError):
        if float(text) > 0:
            return timedelta(seconds=max(float(text), 0.001))
    raise ValueError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, but is {text!r}.")


def asked_device_type() -> str | None:
    """The kind of device that the user has chosen for the job, if any."""
    if (text := os.environ.get(DEVICE_VARIABLE) or None) not in (None, "cpu", "cuda"):
        raise ValueError(f"{DEVICE_VARIABLE} must be cpu or cuda, but is {text!r}.")
    return text


def compares_ranks() -> bool:
    """Whether the first steps compare what the ranks should hold alike."""
    return os.environ.get(COMPARE_VARIABLE, "").strip().lower() not in ("0", "false", "no", "off")


def is_launched() -> bool:
    """Whether this process is one of the ranks that torchrun, srun or `launcher.launch` started.

    Under srun it sets the variables that torchrun would have set, which torch and other libraries read.
    """
    if "RANK" not in os.environ:
        for name, value in _from_slurm().items():
            os.environ.setdefault(name, value)
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _from_slurm() -> dict[str, str]:
    """Empty outside a step of several tasks. A batch script has SLURM_NTASKS too, but is one process."""
    variables = os.environ
    if "SLURM_PTY_PORT" in variables and any(map(os.isatty, range(3))):  # the shell of `srun --pty`, not a step in it
        return {}
    step = variables.get("SLURM_STEP_ID") or variables.get("SLURM_STEPID") or ""
    tasks = variables.get("SLURM_STEP_NUM_TASKS") or variables.get("SLURM_NTASKS") or "1"
    if not step.isdecimal() or int(step) >= FIRST_SPECIAL_STEP or int(tasks) < 2:
        return {}
    nodes = variables.get("SLURM_STEP_NODELIST") or variables["SLURM_JOB_NODELIST"]
    found = {
        "RANK": variables["SLURM_PROCID"],
        "WORLD_SIZE": tasks,
        "LOCAL_RANK": variables["SLURM_LOCALID"],
        "MASTER_ADDR": re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0],  # gpu[07-09,12],big1 starts with gpu07
        "MASTER_PORT": str(FIRST_PORT + (int(variables["SLURM_JOB_ID"]) * 101 + int(step)) % PORTS),
    }
    if variables.get("SLURM_STEP_NUM_NODES") == "1":
        found["LOCAL_WORLD_SIZE"] = tasks
    return found


def local_rank() -> int:
    """This rank's number on its machine. Launchers that leave it out number a machine's ranks in a row."""
    return int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or os.environ.get("RANK", "0"))


def has_gpus_to_itself() -> bool:
    """Whether Slurm has bound GPUs to this task, which then sees its own as number 0, like every other task."""
    return (
        "SLURM_GPUS_PER_TASK" in os.environ
        and os.environ.get("RANK") == os.environ.get("SLURM_PROCID")
        and (os.environ.get("WORLD_SIZE") == os.environ.get("SLURM_NTASKS"))
    )
