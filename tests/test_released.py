"""What release 0.1.0 stored and documented still works.

The archives in `released/` were written by commit ced8704. Never write them again; add a new file for a new format.

- `run/`: three steps of a diffusion DiT on two ranks, with sharded parameters and an average, less its report.
- `resumed.jsonl`: the metrics of that run, resumed to six steps. `predicted.nc`: its prediction after three.
- `piece<rank>.pt`: `torch.save` of three ShardTensors on a 2 x 2 mesh.
- `forecast/`, `points/`: two steps of an FNO on `weather.nc` and of a Transolver on `clouds/`, on two ranks. The files
  of their names hold a prediction after those steps, and the metrics and the summary after five.
- `examples/`: as released.
"""

import contextlib
import importlib
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import xarray
from harness import assert_same, mesh_of
from jobs import losses, predict, summary, train, within
from test_examples import ROOT, run_example

from domain_parallel.data.loading import load_examples
from domain_parallel.data.outline import outline_of
from domain_parallel.training.trained import load_run

PUBLIC = {
    "domain_parallel": """DivergenceError GatherWarning Hardware LayoutError Partition ShardTensor balanced_sizes check
        choose_mesh debug explain init_mesh knn matmul neighborhood_attention parallelize partition radius_search
        reduce_together register_rule scatter_tensor shard shard_alike strict sync_module_over_mesh""",
    "domain_parallel.comm": "traffic",
    "domain_parallel.core.saving": "restored",  # saved ShardTensors name it
    "domain_parallel.data.batches": "Batch prefetch read_batch",
    "domain_parallel.data.loading": "load_examples load_unlabelled",
    "domain_parallel.data.outline": "outline_of",
    "domain_parallel.data.rollout": "roll_out",
    "domain_parallel.data.writing": "PredictionWriter",
    "domain_parallel.models": "DiT FNO GNO Transolver UNet",
    "domain_parallel.training.trained": "load_run",
}

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def stored(tmp_path):
    for path in (Path(__file__).parent / "released").glob("0.1.0*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("module", PUBLIC)
def test_the_documented_names_can_be_imported(module):
    assert [name for name in PUBLIC[module].split() if not hasattr(importlib.import_module(module), name)] == []


def test_the_examples_are_unchanged_or_still_run(ranks, stored):
    """test_examples.py runs those that are unchanged."""
    released = sorted((stored / "examples").iterdir())
    assert len(released) == 7
    for path in released:
        if not (current := ROOT / "examples" / path.name).exists() or current.read_bytes() != path.read_bytes():
            assert all(text.endswith("same as on one device\n") for text in ranks.run(run_example, path))


def logged(file):
    return [json.loads(line)["loss"] for line in file.read_text().splitlines()]


def test_a_run_predicts_the_same_values_and_resumes_with_the_same_losses(ranks, stored):
    run = stored / "run"
    assert "error" not in ranks.run(predict, f"run.dir={run}", f"output={stored}/new.nc")[0]
    xarray.testing.assert_allclose(*map(xarray.load_dataset, (stored / "new.nc", stored / "predicted.nc")), atol=1e-4)
    printed = ranks.run(train, str(run / "config.yaml"), f"run.dir={run}", "train.steps=6", "mesh.domain=[2,2]")[0]
    assert "resuming" in printed and losses(run) == pytest.approx(logged(stored / "resumed.jsonl"), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "keys", "suffix"),
    [("forecast", ["data.path=weather.nc", "steps=2"], ".nc"), ("points", ["data.path=clouds/s1.npz"], ".npz")],
)
def test_a_run_on_files_predicts_resumes_and_scores_the_same(ranks, stored, name, keys, suffix):
    assert "error" not in ranks.run(within, stored, predict, f"run.dir={name}", *keys, f"output=new{suffix}")[0]
    found, expected = (stored / f"{stem}{suffix}" for stem in ("new", name))
    if suffix == ".nc":
        found = xarray.load_dataset(found).drop_vars("valid_time")
        xarray.testing.assert_allclose(found, xarray.load_dataset(expected), atol=1e-4)
    else:
        torch.testing.assert_close(dict(np.load(found)), dict(np.load(expected)), atol=1e-4, rtol=1e-4)

    printed = ranks.run(within, stored, train, f"{name}/config.yaml", "train.steps=5", "mesh.domain=4")[0]
    assert "resuming" in printed and losses(stored / name) == pytest.approx(logged(stored / f"{name}.jsonl"), rel=1e-4)
    scores = json.loads((stored / f"{name}.json").read_text())
    for key, value in scores.items():
        assert key == "waiting_share" or summary(stored / name)[key] == pytest.approx(value, rel=1e-3), key


def test_a_stored_run_feeds_the_documented_functions(stored):
    with contextlib.chdir(stored):
        run = load_run("forecast")
        examples, _ = load_examples(run.config.data, run.config.task)
    assert run.outline.items() <= outline_of(examples).items() and len(examples) == run.data["examples"]
    torch.testing.assert_close(run.weights, torch.load(stored / "forecast/weights.pt", weights_only=True))


def load_pieces(folder):
    mesh_of((2, 2))
    found, x = torch.load(folder / f"piece{dist.get_rank()}.pt", weights_only=True), torch.arange(60.0).view(3, 5, 4)
    assert [shape[2] for shape in found["cut"].sharding_shapes(1)] == [1, 3]
    for name, expected in {"cut": x, "merged": x.flatten(1), "pending": x.sum(2)}.items():
        assert_same(found[name], expected, name)


def test_saved_shard_tensors_load(ranks, stored):
    ranks.run(load_pieces, stored)
