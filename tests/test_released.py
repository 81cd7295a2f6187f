"""What release 0.1.0 stored and documented still works.

`released/0.1.0.tar.xz` was written by commit ced8704. Never write it again; add a new file for a new format.

- `run/`: three steps of a diffusion DiT on two ranks, with sharded parameters and an average, less its report.
- `resumed.jsonl`: the metrics of that run, resumed to six steps. `predicted.nc`: its prediction after three.
- `piece<rank>.pt`: `torch.save` of three ShardTensors on a 2 x 2 mesh.
"""

import importlib
import json
import tarfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import xarray
from harness import assert_same, mesh_of
from jobs import losses, predict, train

PUBLIC = {
    "domain_parallel": """DivergenceError GatherWarning Hardware LayoutError Partition ShardTensor balanced_sizes check
        choose_mesh debug explain init_mesh knn matmul neighborhood_attention parallelize partition radius_search
        reduce_together register_rule scatter_tensor shard shard_alike strict sync_module_over_mesh""",
    "domain_parallel.comm": "traffic",
    "domain_parallel.core.saving": "restored",  # saved ShardTensors name it
    "domain_parallel.models": "DiT FNO GNO Transolver UNet",
    "domain_parallel.training.trained": "load_run",
}

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).parent / "released" / "0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("module", PUBLIC)
def test_the_documented_names_can_be_imported(module):
    assert [name for name in PUBLIC[module].split() if not hasattr(importlib.import_module(module), name)] == []


def test_a_run_predicts_the_same_values_and_resumes_with_the_same_losses(ranks, stored):
    run = stored / "run"
    assert "error" not in ranks.run(predict, f"run.dir={run}", f"output={stored}/new.nc")[0]
    xarray.testing.assert_allclose(*map(xarray.load_dataset, (stored / "new.nc", stored / "predicted.nc")), atol=1e-4)
    printed = ranks.run(train, str(run / "config.yaml"), f"run.dir={run}", "train.steps=6", "mesh.domain=[2,2]")[0]
    expected = [json.loads(line)["loss"] for line in (stored / "resumed.jsonl").read_text().splitlines()]
    assert "resuming" in printed and losses(run) == pytest.approx(expected, rel=1e-4)


def load_pieces(folder):
    mesh_of((2, 2))
    found, x = torch.load(folder / f"piece{dist.get_rank()}.pt", weights_only=True), torch.arange(60.0).view(3, 5, 4)
    assert [shape[2] for shape in found["cut"].sharding_shapes(1)] == [1, 3]
    for name, expected in {"cut": x, "merged": x.flatten(1), "pending": x.sum(2)}.items():
        assert_same(found[name], expected, name)


def test_saved_shard_tensors_load(ranks, stored):
    ranks.run(load_pieces, stored)
