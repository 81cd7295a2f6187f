"""Jobs under torchrun, on two nodes that are network namespaces of this machine, joined by one link."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from jobs import TINY, assert_same_run, living, logged_steps, losses, saved_steps, succeed, until

RUN = [*TINY, "train.epochs=15", "train.checkpoint_every=4"]
ENDLESS = ["train.epochs=10000", "train.checkpoint_every=100000"]
ADDRESSES = "10.0.0.1", "10.0.0.2"


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


class Node:
    def __init__(self, index, logs):
        self.index, self.name, self.log = index, f"domain-parallel-{os.getpid()}-{index}", logs / f"node{index}.log"
        self.agent = None

    def start(self, *overrides, nodes=2, ranks=1, restarts=0, **environment):
        torchrun = [f"--nnodes={nodes}", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}", "--rdzv-id=job"]
        torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400"]
        torchrun += [f"--local-addr={ADDRESSES[self.index]}", f"--rdzv-conf=is_host={int(self.index == 0)}"]
        command = [sys.executable, "-m", "torch.distributed.run", *torchrun, "-m", "domain_parallel", "train"]
        environment |= {"GLOO_SOCKET_IFNAME": "wire", "PYTHONPATH": str(Path(__file__).parents[1])}
        with open(self.log, "a") as log:
            self.agent = subprocess.Popen(
                ["ip", "netns", "exec", self.name, *command, *RUN, *overrides],
                env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
                cwd=self.log.parent,
                stdout=log,
                stderr=log,
            )

    def processes(self):
        """All that this node's agents have started, since the namespace is the test's own."""
        return subprocess.run(["ip", "netns", "pids", self.name], capture_output=True, text=True).stdout.split()

    def wait(self, seconds=90):
        status = self.agent.wait(seconds)
        until(lambda: not self.processes(), 5)
        return status

    def kill(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        if self.agent:
            self.agent.wait()

    def errors(self):
        return [line for line in self.log.read_text().splitlines() if line.startswith(("error: ", "Traceback"))]


@pytest.fixture
def nodes(tmp_path):
    if not shutil.which("ip"):
        pytest.skip("network namespaces need Linux and iproute2")
    nodes = [Node(index, tmp_path) for index in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for node in nodes:
                ip("netns", "add", node.name)
                stack.callback(ip, "netns", "delete", node.name)
                stack.callback(node.kill)
            ip(
                "-n",
                nodes[0].name,
                "link",
                "add",
                "name",
                "wire",
                "type",
                "veth",
                "peer",
                "name",
                "wire",
                "netns",
                nodes[1].name,
            )
            for node, address in zip(nodes, ADDRESSES):
                ip("-n", node.name, "address", "add", f"{address}/24", "dev", "wire")
                for device in ("lo", "wire"):
                    ip("-n", node.name, "link", "set", "dev", device, "up")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces are not allowed here: {error.stderr.strip()}")
        yield nodes
        for node in nodes:  # pytest shows this after a failure
            print(node.log.read_text() if node.agent else "")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    succeed(*RUN, f"run.dir={folder}")
    return folder


def test_two_nodes_give_one_processs_losses_though_one_is_late(nodes, reference, tmp_path):
    keys = ["mesh.domain=3", "train.shard_parameters=true", "run.timeout=3", "run.dir=run"]
    nodes[1].start(*keys, ranks=2)
    time.sleep(6)
    nodes[0].start(*keys)
    assert [node.wait() for node in nodes] == [0, 0]
    assert_same_run(tmp_path / "run", reference)


def test_a_killed_node_is_replaced_and_the_run_resumes_in_its_default_folder(nodes, reference, tmp_path):
    folder = tmp_path / "runs/custom-regression-job"
    options = {"restarts": 2, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # as docs/command/jobs.md has it
    nodes[0].start(**options)
    nodes[1].start(**options, FAULT="hang 1 11")
    until(lambda: logged_steps(folder) == 10 and saved_steps(folder) == [4, 8])
    nodes[1].kill()
    nodes[1].start(**options)
    assert [node.wait() for node in nodes] == [0, 0]
    assert nodes[0].errors()[0].startswith("error: rank 1 has ended") and "after step 8" in nodes[0].log.read_text()
    assert_same_run(folder, reference)


def test_a_cut_link_ends_in_a_time_out_on_both_sides(nodes, tmp_path):
    for node in nodes:
        node.start(*ENDLESS, "run.timeout=3", "run.dir=run")
    until(lambda: logged_steps(tmp_path / "run") > 2)
    ip("-n", nodes[1].name, "link", "set", "dev", "wire", "down")
    until(lambda: not any(living(parent=node.agent.pid) for node in nodes), 15)
    for node, other in zip(nodes, (1, 0)):
        assert f"nothing from rank {other} for 3 s (run.timeout)" in node.errors()[0]
    assert nodes[0].wait(30) != 0


def test_a_ranks_error_comes_first_on_every_node(nodes):
    for node in nodes:
        node.start("run.dir=run", FAULT="raise_among_busy 1 3")
    until(nodes[0].errors)
    for node in nodes:
        assert node.wait(30) != 0 and node.errors()[0] == "error: rank 1 failed:"
        assert node.log.read_text().count("ValueError: the model's own fault") == 1


def test_sigterm_to_one_torchrun_saves_on_all_nodes(nodes, tmp_path):
    for node in nodes:
        node.start(*ENDLESS, "run.dir=run")
    until(lambda: logged_steps(tmp_path / "run") > 2)
    nodes[1].agent.terminate()
    assert all(node.wait(30) for node in nodes)
    assert saved_steps(tmp_path / "run") == [len(losses(tmp_path / "run"))]


def test_torchrun_restarts_a_killed_rank_and_no_rank_outlives_a_killed_torchrun(nodes, tmp_path):
    nodes[0].start("train.epochs=10000", "run.dir=run", nodes=1, ranks=2, restarts=1)
    until(lambda: saved_steps(tmp_path / "run"))
    os.kill(living(parent=nodes[0].agent.pid)[1], signal.SIGKILL)
    until(lambda: "resuming" in nodes[0].log.read_text())
    assert nodes[0].errors()[0].startswith("error: rank 1 has ended")
    nodes[0].agent.kill()
    assert nodes[0].wait() == -signal.SIGKILL and not nodes[0].processes()
