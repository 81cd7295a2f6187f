"""Lightning, accelerate, torchmetrics and safetensors around a split model, against one process."""

import contextlib
import copy
import functools
import importlib
import importlib.util
import os
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import assert_same, cut_up, mesh_of, mesh_on
from pool import on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import domain_parallel as dp

RECIPES = Path(__file__).parents[2] / "examples" / "frameworks"
MISSING = [
    name for name in ("accelerate", "lightning", "safetensors", "torchmetrics") if not importlib.util.find_spec(name)
]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}

pytestmark = [pytest.mark.cpu_only, pytest.mark.skipif(bool(MISSING), reason=f"needs {MISSING}")]


@contextlib.contextmanager
def as_under_torchrun():
    ranks = dict.fromkeys(("RANK", "LOCAL_RANK"), str(dist.get_rank()))
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "4")
    job = {"GROUP_RANK": "0", "TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    with mock.patch.dict(os.environ, ranks | sizes | job):
        yield


def problem():
    torch.manual_seed(0)
    dataset = TensorDataset(torch.randn(8, 3, 15, 16), torch.randn(8, 1, 15, 16))
    return dataset, nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 1, 3, padding=1))


def trained_alone():
    """The recipes in one process: the weights, and the last epoch's mean loss and absolute error."""
    dataset, net = problem()
    optimizer, sampler = torch.optim.SGD(net.parameters(), 0.1), DistributedSampler(dataset, 1, 0)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        scores = []
        for x, y in DataLoader(dataset, 4, sampler=sampler):
            optimizer.zero_grad()
            (loss := F.mse_loss(prediction := net(x), y)).backward()
            optimizer.step()
            scores.append([loss.item(), F.l1_loss(prediction, y).item()])
    return net, torch.tensor(scores).mean(0)


@pytest.mark.parametrize("name", sorted(path.name for path in RECIPES.glob("*.py")))
@on_ranks
def test_a_recipe_trains_as_one_process_does(name):
    with as_under_torchrun(), dp.strict():
        found = runpy.run_path(str(RECIPES / name), run_name="__main__")
    net, scores = trained_alone()
    assert_close(list(found["model"].parameters()), list(net.parameters()))
    if "trainer" in found:
        assert_close(torch.stack([found["trainer"].callback_metrics[key] for key in ("loss", "error")]), scores)


def cut(tensor):
    return dp.shard(tensor, mesh_of(4), 2, (6, 0, 1, 8))


def lightning_module(package, net):
    class Module(importlib.import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            x, y = map(cut, batch)
            error = self.net(x) - y
            self.log("total", y.sum(), reduce_fx="sum", sync_dist=True, on_step=False, on_epoch=True)
            self.log("worst", error.abs().amax(), prog_bar=True)  # which only rank 0 reads
            return error.square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)

    return Module()


@pytest.mark.parametrize("parallelized", ["net", "module", None])
@on_ranks
def test_the_trainers_own_sampler_is_an_error(parallelized):
    import lightning

    dataset, net = problem()
    module = lightning_module("lightning.pytorch", net)
    if parallelized:
        dp.parallelize(net if parallelized == "net" else module, mesh_of(4))
    with as_under_torchrun(), pytest.raises(dp.DivergenceError, match="different samples"):
        lightning.Trainer(accelerator="cpu", devices=4, max_steps=1, **QUIET).fit(module, DataLoader(dataset))


@pytest.mark.parametrize("tool", ["fabric", "accelerate"])
@on_ranks
def test_a_prepared_loader_of_torchs_is_an_error(tool):
    import accelerate
    import lightning

    dataset, net = problem()
    dp.parallelize(net, mesh_of(4))
    with as_under_torchrun():
        if tool == "fabric":
            (fabric := lightning.Fabric(accelerator="cpu", devices=4)).launch()
            model, loader = fabric.setup(net), fabric.setup_dataloaders(DataLoader(dataset))
        else:
            model, loader = accelerate.Accelerator(cpu=True).prepare(net, DataLoader(dataset))
        with pytest.raises(dp.DivergenceError, match="different samples"):
            model(cut(next(iter(loader))[0]))


class Positioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.position = nn.Conv2d(3, 1, 3, padding=1), nn.Parameter(torch.randn(1, 3, 15, 16))

    def forward(self, x):
        return self.conv(x + self.position)


def split(net):
    return dp.parallelize(copy.deepcopy(net), mesh_of(4), split={"position": {"dim": 2, "sizes": (6, 0, 1, 8)}})


def fit_and_resume(package, folder):
    (dataset, _), net, path = problem(), Positioned(), f"{folder}/last.ckpt"
    for epochs in (1, 2):
        with as_under_torchrun():
            trainer = importlib.import_module(package).Trainer(accelerator="cpu", devices=4, max_epochs=epochs, **QUIET)
            loader = dp.data_loader(dataset, mesh_of(4), 4)
            trainer.fit(lightning_module(package, split(net)), loader, ckpt_path=path if epochs == 2 else None)
            trainer.save_checkpoint(path)
    assert_close(trainer.callback_metrics["total"], dataset.tensors[1].sum())
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.5)
    for x, y in [*DataLoader(dataset, 4)] * 2:
        optimizer.zero_grad()
        F.mse_loss(net(x), y).backward()
        optimizer.step()
    saved = torch.load(path)
    assert_close(saved["state_dict"], net.state_dict(prefix="net."))
    assert_close(saved["optimizer_states"][0]["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_trainer_logs_saves_and_resumes_with_a_split_weight(ranks, tmp_path, package):
    ranks.run(fit_and_resume, package, tmp_path)


def save_and_load(folder):
    import lightning
    from safetensors.torch import load_model, save_file, save_model

    net, other = Positioned(), Positioned()
    with as_under_torchrun():
        (fabric := lightning.Fabric(accelerator="cpu", devices=4)).launch()
        fabric.save(folder / "fabric.ckpt", {"model": fabric.setup(split(net))})
        assert_close(torch.load(folder / "fabric.ckpt")["model"], net.state_dict())
        fabric.load(folder / "fabric.ckpt", {"model": fabric.setup(loaded := split(other))})
    assert_same(loaded.position, net.position)
    for save in (functools.partial(save_file, loaded.state_dict()), functools.partial(save_model, loaded)):
        with pytest.raises(ValueError, match="position.*full_state_dict"):
            save(folder / "piece.safetensors")
    if state := dp.full_state_dict(loaded):
        save_file(state, folder / "whole.safetensors")
    dist.barrier()
    load_model(loaded := split(other), folder / "whole.safetensors")
    assert_same(loaded.position, net.position)


def test_fabric_and_safetensors_save_and_load_a_split_weight(ranks, tmp_path):
    ranks.run(save_and_load, tmp_path)


def metrics():
    import torchmetrics as tm

    return {
        "sum": (tm.SumMetric(), lambda x, y: (x,)),
        "sum of a loss": (tm.SumMetric(), lambda x, y: (F.mse_loss(x, y, reduction="sum"),)),
        "mean": (tm.MeanMetric(), lambda x, y: (x,)),
        "errors": (tm.MetricCollection([tm.MeanSquaredError(), tm.MeanAbsoluteError()]), lambda x, y: (x, y)),
        "pearson": (tm.PearsonCorrCoef(), lambda x, y: (x.flatten(), y.flatten())),
        "counts": (tm.classification.BinaryStatScores(), lambda x, y: (x.sigmoid(), y > 0)),
        "list": (tm.CatMetric(), lambda x, y: (x.mean((1, 2)),)),
    }


@pytest.mark.parametrize("way", ["thin", "grid", "replicas", "one replica", "few", "plain"])
@on_ranks
def test_a_metric_counts_each_sample_once(way):
    batches, rank = torch.randn(4, 2, 3, 9, 7), dist.get_rank()
    for (name, (metric, given)), (alone, _) in zip(metrics().items(), metrics().values()):
        for part in alone.modules():
            part.sync_on_compute = part._to_sync = False
        for _ in range(2):
            metric.reset(), alone.reset()
            for at, (x, y) in enumerate(batches):
                alone.update(*given(x, y))
                if way == "plain":  # each rank's own sample, as torchmetrics expects
                    pair = (x, y) if at == rank else None
                elif "replica" in way:
                    is_mine = (at // 2 if way == "replicas" else 1) == rank // 2
                    pair = [dp.shard(t, mesh_of(2, 2)["domain"], 1, (2, 7)) for t in (x, y)] if is_mine else None
                elif way == "few":
                    pair = [dp.shard(t, mesh_on(2, 3), 1, (2, 7)) for t in (x, y)]
                else:
                    pair = [cut_up(t, (1, 2), way) for t in (x, y)]
                if pair:
                    (metric.update if at % 2 or name == "pearson" else metric)(*given(*pair))
            assert_close(metric.compute(), alone.compute(), msg=lambda text, name=name: f"{name}: {text}")


@on_ranks
def test_metrics_that_share_a_state_count_it_alike():
    import torchmetrics as tm

    x = torch.rand(1, 1, 15)
    collection = tm.MetricCollection({name: tm.classification.BinaryStatScores() for name in "ab"})
    for given, copies in ((torch.clone, 4), (cut, 1), (torch.clone, 4)):
        collection.reset()
        collection.update(given(x), given(x > 0))
        assert [counts[-1] for counts in collection.compute().values()] == [15 * copies] * 2
