"""The tools as the command and the trainer offer them."""

import json

import pytest
import torch.distributed as dist
import yaml
from jobs import TINY, assert_same_run, train
from torch import nn

from domain_parallel import cli
from domain_parallel.comm import traffic
from domain_parallel.training.config.compose import load_config
from domain_parallel.training.planning import explain_run

SMALL = ["data.pde.grid=[13,10]", "data.pde.samples=10", "train.batch_size=4", "train.epochs=2"]


def sent_in_a_step(folder, words):
    sent = []
    for steps in (1, 2):
        with traffic() as meter:
            output = train(*words, f"train.steps={steps}", f"run.dir={folder}/{steps}")
        assert not output.startswith("error"), output
        sent.append(meter.bytes)
    return sent[1] - sent[0], explain_run(load_config(words), 4)[1].ranks[dist.get_rank()].bytes


def test_explain_plays_the_trainers_step(ranks, tmp_path):
    words = [*TINY, *SMALL, "task=forecast", "task.steps=2", "mesh.domain=2", "mesh.data=2", "train.accumulate=2"]
    words += ["train.precision=bf16", "train.activation_checkpointing=true", "train.ema=0.9", "data.pde.channels=2"]
    words += ["mesh.speeds=[1,2,1,2]", "mesh.align=2", "task.rollout=1"]
    for real, planned in ranks.run(sent_in_a_step, tmp_path, words):
        assert real == planned > 0


def test_the_explain_command_needs_no_data(tmp_path, capsys):
    words = ["model=unet", "model.depth=1", "grid=[721,1440]", "channels=[73,5]", f"page={tmp_path}/a page.html"]
    assert cli.main(["explain", *words, "mesh.domain=[8,8]"]) == 0
    output = capsys.readouterr().out
    assert "on 64 ranks" in output and "8x73x721x1440" in output and "8x5x721x1440" in output
    assert (tmp_path / "a page.html").read_text().count("<rect") >= 64
    for bad, text in (("mesh.domain=[2,2,2]", "cuts 3 axes"), ("mesh.data=auto", "needs"), ("data.path=x.nc", "file")):
        assert cli.main(["explain", *words, bad]) == 1 and text in capsys.readouterr().err


def test_the_plan_knows_of_sharded_parameters_and_of_nodes():
    words = ["model=dit", "model.width=256", "model.depth=4", "data.pde.grid=[32,32]", "train.batch_size=2"]
    words += ["train.accumulate=2", "train.ema=0.9", "train.activation_checkpointing=true"]

    def explained(*keys):
        return explain_run(load_config([*words, *keys]), 16)[1]

    whole = explained("mesh.domain=16")
    sharded = explained("mesh.domain=16", "train.shard_parameters=true", "mesh.ranks_per_node=16")
    assert sharded.fullest.resting_bytes < whole.fullest.resting_bytes / 12
    assert sharded.peak_bytes < whole.peak_bytes / 3 and sharded.network_bytes == 0 < whole.network_bytes


def test_auto_speeds_the_debug_mode_and_the_profile_leave_a_run_as_it_is(ranks, tmp_path):
    words = [*TINY, "data.pde.grid=[8,40]", "train.steps=2"]
    link = ["mesh.domain=auto", "mesh.link_gb_per_s=1e-6", "train.profile=true"]
    output = ranks.run(train, *words, *link, f"run.dir={tmp_path}/auto")[0]
    assert yaml.safe_load((tmp_path / "auto/config.yaml").read_text())["mesh"]["domain"] == [1, 4], output
    assert "'mesh.domain=[1,4]'" in output and "waiting for messages" in output
    assert json.loads((tmp_path / "auto/summary.json").read_text())["waiting_share"] > 0
    events = json.loads((tmp_path / "auto/profile/rank3.json").read_text())["traceEvents"]
    assert any(event["name"] == "domain_parallel::wait exchange (aten.convolution_backward)" for event in events)

    uneven = ["mesh.speeds=[1,1,2,4]", "run.debug=true", f"run.dir={tmp_path}/uneven"]
    assert "1+1+2+4" in (output := ranks.run(train, *words, *uneven)[0]).replace(" ", ""), output
    assert_same_run(tmp_path / "uneven", tmp_path / "auto")
    assert "that fits" in ranks.run(train, *words, "mesh.domain=auto", "mesh.memory_gb=1e-9")[0]


@pytest.mark.parametrize("model, status", [("jobs.Net", 0), ("test_tool_commands.Wrong", 1)])
def test_the_check_command(model, status, capsys):
    assert cli.main(["check", f"model._target_={model}", "grid=[7,5]"]) == status
    assert ("The first difference is in module" if status else "All agree") in capsys.readouterr().out


class Wrong(nn.Module):
    def forward(self, x):
        return x * x.to_local().shape[2] if hasattr(x, "to_local") else x
