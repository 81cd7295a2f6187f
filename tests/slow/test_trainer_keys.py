"""The keys that change how a step is computed: each on a split mesh, against one process."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from domain_parallel.models import FNO
from harness import kernels, mesh_of
from jobs import TINY, Net, assert_same_run, losses, succeed, train
from torch.distributed.tensor import DTensor

from domain_parallel import parallelize, shard
from domain_parallel.comm import traffic
from domain_parallel.errors import UserError
from domain_parallel.runtime import job
from domain_parallel.training import loop, trainer
from domain_parallel.training.checkpoint.store import Checkpoint
from domain_parallel.training.config.compose import load_config
from domain_parallel.training.recompute import recompute_blocks
from domain_parallel.training.schedule import Schedule
from domain_parallel.training.state import TrainState

RUN = [*TINY, "train.steps=5"]
PLAIN = ["model.dropout=0", "model.norm=false"]  # so that an example's loss does not depend on its micro-batch
SAVING = ["train.shard_parameters=true", "train.activation_checkpointing=true"]
MODELS = {
    "fno": ["model=fno", "model.width=6", "model.depth=2", "model.modes=2"],
    "dit": ["model=dit", "model.width=8", "model.depth=2", "model.heads=2", "model.patch=2"],
    "unet": ["model=unet", "model.width=8", "model.depth=1"],
}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    @functools.cache
    def folder_of(*keys):
        folder = tmp_path_factory.mktemp("one")
        succeed(*keys, f"run.dir={folder}")
        return folder

    return folder_of


def split(ranks, folder, *keys):
    output = ranks.run(train, "mesh.data=2", *keys, f"run.dir={folder}")[0]
    assert "test RMSE" in output, output
    return folder


@pytest.mark.parametrize(
    ("keys", "saving"),
    [
        ([], ["train.shard_parameters=true", "mesh.data=1"]),
        ([], ["train.activation_checkpointing=true"]),
        (["train.ema=0.5", "optimizer.clip=0.01"], ["train.shard_parameters=true"]),
        (["optimizer.clip=null"], []),
        (PLAIN, ["train.accumulate=2"]),
        (["task=forecast", "task.history=6", "task.steps=2"], SAVING),
        (["task=diffusion", "task.members=2", "task.sampler_steps=2"], SAVING),
        (PLAIN, ["train.accumulate=4", "train.shard_parameters=true", "train.activation_checkpointing=true"]),
    ],
    ids=" ".join,
)
def test_a_split_mesh_gives_one_processs_results(ranks, one_process, tmp_path, keys, saving):
    reference = one_process(*RUN, *keys)
    assert_same_run(split(ranks, tmp_path, *RUN, *keys, *saving), reference)
    # Adam's steps would hide a wrong scale of the gradients, which its moments show.
    found, expected = (
        Checkpoint(folder / "checkpoints/step-00000005").read_whole("") for folder in (tmp_path, reference)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def test_clipping_limits_the_gradients_norm(one_process):
    def norm(*keys):
        state = Checkpoint(one_process(*RUN, *keys) / "checkpoints/step-00000005").read_whole("optimizer.")
        return sum(value.sum() for key, value in state.items() if key.endswith("exp_avg_sq")) / (1 - 0.95**5)

    assert norm("train.ema=0.5", "optimizer.clip=0.01") == pytest.approx(0.01**2, rel=1e-3)
    assert norm("optimizer.clip=null") > norm()


@pytest.mark.parametrize("model", MODELS)
def test_bf16_with_all_other_keys_is_close_to_one_process(ranks, one_process, tmp_path, model):
    keys = [*MODELS[model], *RUN[1:], "train.ema=0.5", "train.precision=bf16"]
    keys += ["data.pde.samples=6", "train.batch_size=4"]  # one shape of batch to plan for
    keys += ["optimizer.lr=0.005"]  # at 0.02, rounding alone moves one process's fifth loss by 1%
    saving = ["train.shard_parameters=true", "train.activation_checkpointing=true", "train.accumulate=2"]
    assert_same_run(split(ranks, tmp_path, *keys, *saving), one_process(*keys), 1e-2)


def test_bf16_changes_only_the_rounding(one_process):
    full, half = losses(one_process(*RUN)), losses(one_process(*RUN, "train.precision=bf16"))
    assert half == pytest.approx(full, rel=2e-2) and half != pytest.approx(full, rel=1e-5)


def _parameters_held(folder):
    with mock.patch.object(trainer, "fit", wraps=trainer.fit) as fit:
        train(*TINY, "train.steps=1", "train.shard_parameters=true", "train.ema=0.5", f"run.dir={folder}")
    state = fit.call_args.args[2].state_dict()
    names = [key for key in state if "blocks.0.0.weight" in key and not key.endswith(".step")]
    return [len(state[name].to_local()) for name in names if isinstance(state[name], DTensor)]


def test_sharding_cuts_weights_moments_and_averages(ranks, tmp_path):
    assert ranks.run(_parameters_held, tmp_path) == [[1] * 4] * 3 + [[0] * 4]


def _spectral_pieces(*keys):
    with mock.patch.object(trainer, "fit", wraps=trainer.fit) as fit:
        assert "error" not in train(*keys)
    state = fit.call_args.args[2].state_dict()
    return [len(t.to_local()) for key, t in state.items() if "0.spectral.weight" in key and not key.endswith(".step")]


def test_an_fno_is_cut_by_mode_without_a_key_and_resumes_on_other_meshes(ranks, one_process, tmp_path):
    keys = [*MODELS["fno"], *RUN[1:], "train.ema=0.5", "data.pde.samples=6", "train.batch_size=4"]
    reference, keys = one_process(*keys), [*keys, f"run.dir={tmp_path}/run"]
    sharded = ["mesh.data=2", "train.shard_parameters=true"]
    assert ranks.run(_spectral_pieces, *keys, "train.steps=2", *sharded) == [[3] * 4] * 4
    assert ranks.run(_spectral_pieces, *keys, "mesh.domain=[2,2]") == [[2] * 4] * 3 + [[0] * 4]
    assert_same_run(tmp_path / "run", reference)
    found, expected = (torch.load(folder / "weights.pt") for folder in (tmp_path / "run", reference))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert {type(weight) for weight in found.values()} == {torch.Tensor}


@functools.cache
def _table(size):
    return torch.linspace(1, 2, size)


class Caching(Net):
    """Leaves a tensor in a cache. With `reads`, it cannot be built on the meta device."""

    def __init__(self, in_channels, out_channels, reads):
        super().__init__(in_channels, out_channels)
        self.size = 2 + reads
        _table(self.size)
        self.rate = torch.rand(()).item() if reads else 1

    def forward(self, x):
        return super().forward(x) * _table(self.size)[1] * self.rate


@pytest.mark.parametrize("reads", [False, True])
def test_any_model_starts_from_the_same_weights_when_they_are_sharded(ranks, tmp_path, reads):
    keys = [*RUN[1:-1], f"model._target_={__name__}.Caching", f"model.reads={reads}", "train.steps=1"]
    output = ranks.run(train, *keys, "train.shard_parameters=domain", f"run.dir={tmp_path}/sharded")[0]
    assert ("each rank builds the whole model" in output) == reads, output
    ranks.run(train, *keys, f"run.dir={tmp_path}/whole")
    assert_same_run(tmp_path / "sharded", tmp_path / "whole")


def test_recomputed_blocks_keep_fewer_activations():
    def saved(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            model(torch.ones(2, 1, 32, 32))
        return sum(sizes)

    model = Net(1, 1)
    before = saved(model)
    recompute_blocks(model)
    assert saved(model) < 0.6 * before
    with pytest.raises(UserError, match="finds no blocks"):
        recompute_blocks(torch.nn.Sequential(torch.nn.Linear(1, 1)))


def _messages(folder, steps):
    agree, sent = loop.agree, []

    def metered(*args):
        with traffic() as meter:
            result = agree(*args)
        sent.append((meter.messages, meter.bytes))
        return result

    with mock.patch.object(job, "total", wraps=job.total) as total, mock.patch.object(loop, "agree", metered):
        train(*TINY, f"train.steps={steps}", f"run.dir={folder}/{steps}")
    return total.call_count, sent


def _collectives_after_the_passes(sharded):
    """Torch's and ours, from the clipping to the update of the average."""
    config = load_config(["optimizer.weight_decay=0", "train.ema=0.5"])
    mesh, model = mesh_of((3, 3)), FNO(1, 1, 2, modes=2, width=4, depth=2)
    parallelize(
        model, mesh, split=model.parameter_splits if "split" in sharded else None, shard_parameters="all" in sharded
    )
    state = TrainState(config, model, Schedule(0.1, 2), mesh.device_type)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    loss = shard(torch.ones(9, 9, requires_grad=True), mesh, (0, 1)).sum()
    with traffic() as sent, kernels() as names:
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        loop.agree({"loss": loss.detach(), "norm": norm}, job.HeldError(), SimpleNamespace(number=0), mesh)
        state.update()
    return [name for name in names if name.startswith("gloo:")], sent.received


@pytest.mark.parametrize("sharded", ["all", "split all"])
def test_on_many_ranks_clipping_and_the_loop_take_a_few_small_all_reduces(nine_ranks, sharded):
    for names, received in nine_ranks.run(_collectives_after_the_passes, sharded):
        assert set(names) == {"gloo:all_reduce"} and len(names) <= 4 and received < 200


def test_the_loop_itself_sends_one_small_message_a_step(ranks, tmp_path):
    for (few, _), (many, sent) in zip(ranks.run(_messages, tmp_path, 1), ranks.run(_messages, tmp_path, 4)):
        assert few == many
        assert len(sent) == 4 and all(0 < messages <= 3 and size <= 3 * 64 for messages, size in sent)  # one a peer
