"""A user's own configuration files, sweeps, and the lists of keys."""

import json
import re

import key_page
import pytest
from jobs import train
from omegaconf import OmegaConf

from domain_parallel import cli
from domain_parallel.errors import UserError
from domain_parallel.runtime import launcher
from domain_parallel.training.config.compose import as_yaml, load_config
from domain_parallel.training.config.sections import Config, ExplainConfig, Keys, PredictConfig

TEXT = """\
model: dit
data:
  path: D:\\Mes données\\été [1].nc
  periodic: lon
train:
optimizer.lr: 1e-3
run: {dir: 2019}
"""
WORDS = [
    "model=dit",
    "data.path=D:\\Mes données\\été [1].nc",
    "data.periodic=[lon]",
    "optimizer.lr=0.001",
    "run.dir=2019",
]


def configured(*words):
    return load_config(cli.arguments_of(cli.parse(["train", *words])))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def test_a_file_equals_the_command_line_however_it_is_saved(tmp_path):
    expected, file = load_config(WORDS), tmp_path / "ma config é.yml"
    ways = [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r"), ("utf-32-le", "\n"), ("cp1252", "\n")]
    for encoding, newline in ways:
        file.write_text(TEXT, encoding=encoding, newline=newline)
        assert load_config([str(file)]) == expected, encoding


@pytest.mark.parametrize(
    "words", [["model=dit", "task=forecast", "run.dir=a\\${b} ${c}"], ["model._target_=my.Net", "model.size={a:1}"]]
)
def test_a_runs_own_config_gives_the_same_run(tmp_path, words):
    config = load_config(words)
    write(tmp_path, {"config.yaml": as_yaml(config)})
    assert load_config([str(tmp_path / "config.yaml")]) == config
    changed = configured("--config-path", str(tmp_path), "model=unet", "seed=3")
    assert (changed.model.name, changed.model.depth, changed.seed, changed.task) == ("unet", 3, 3, config.task)


def test_a_choice_and_dotted_keys_of_the_same_group_both_count(tmp_path):
    write(tmp_path, {"a.yaml": "task.steps: 2\nmodel: dit\nmodel.width: 32\ntask: forecast"})
    expected = load_config(["model=dit", "model.width=32", "task=forecast", "task.steps=2"])
    assert load_config([str(tmp_path / "a.yaml")]) == expected


def test_the_configuration_cannot_be_changed():
    config = load_config([])
    with pytest.raises(ValueError, match="frozen"):
        config.mesh.domain = 2
    assert (config.mesh.replace(domain=2).domain, config.mesh.domain) == (2, None)


def test_a_folder_brings_its_own_options_and_may_be_incomplete(tmp_path):
    files = {
        "train.yaml": "defaults: [{model: wide}, {data: sea}, _self_]\nseed: 5",
        "long.yaml": "defaults: [train, {override task: forecast}]\nrun: {dir: 'runs/${task.name}-${seed}'}",
        "model/wide.yaml": "\ufeff# @package _global_\nmodel: {name: dit, width: 128}",
        "data/sea.yaml": "path: sea.nc",
        "experiment/short.yaml": "# @package _global_\ndefaults: [{override /model: unet}]\ntrain: {epochs: 2}",
    }
    write(tmp_path, files)
    words = ["model=dit", "model.width=128", "data.path=sea.nc", "seed=5"]
    assert configured(f"--config-dir={tmp_path}") == load_config(words)
    config = configured("-cd", str(tmp_path), "-cn", "long", "+experiment=short", "seed=7")
    assert (config.run.dir, config.model.name, config.train.epochs) == ("runs/forecast-7", "unet", 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {epoch: 3}", "unknown key 'train.epoch' in .*a.yaml. Did you mean train.epochs"),
        ("train: {epochs: 0}", "train.epochs must be a whole number"),
        ("model: gnn", "there is no model=gnn. Choose from"),
        ("seed: 1\nseed: 2", "line 2: found duplicate key seed"),
        ("train:\n\tepochs: 3", "line 2: .*indent with spaces"),
        ("seed: !!python/object/apply:os.getpid []", "line 1: could not determine a constructor"),
        ("seed: ${nothing}", "cannot work out seed"),
        ("train.epochs=3", "lines of the form `key: value`|unknown key"),
        ("- seed", "lines of the form `key: value`"),
        ("defaults: [absent]", "absent"),
        ("defaults: [a]", "lead back to the file"),
        ("a: &a [*a, *a]", "more than 10,000 values"),
        ("# nothing", "is empty"),
        ("data: [a.nc]", "`data` must hold indented lines"),
        ("hydra: {run: {dir: a}}", "set run.dir"),
    ],
)
def test_a_wrong_file_is_explained(tmp_path, text, message):
    write(tmp_path, {"a.yaml": text})
    with pytest.raises(UserError, match=message):
        load_config([str(tmp_path / "a.yaml")])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.yaml"], "no configuration file absent.yaml"),
        (["-cd", "absent"], "not a folder"),
        (["-cn"], "expected one argument"),
        (["seed=0,1"], "add --multirun"),
        (["-m", "seed=0,-1"], "seed must be"),
        (["-m", "seed=range(0,1000000000000)"], "more than 1000 runs"),
        (["task=forecast", "data.coarsen=2"], "not for a forecast"),
        (["data.join=rows"], "time or samples"),
    ],
)
def test_wrong_words_start_no_run(capsys, monkeypatch, words, message):
    monkeypatch.setattr(launcher, "launch", lambda *args: pytest.fail("a run was started"))
    assert cli.main(["train", *words]) == 1
    assert message in capsys.readouterr().err


def test_a_sweep_gives_each_run_its_mesh_and_folder_and_outlives_a_failure(capsys, monkeypatch):
    runs = []

    def launch(ranks, function, config, title):
        runs.append((ranks, config.mesh.domain, config.data.path, config.run.dir))
        return int(len(runs) == 2)

    monkeypatch.setattr(launcher, "launch", launch)
    assert cli.main(["train", "-m", "mesh.domain=3,[2,2]", "data.path=é 1.nc,b.nc", "run.dir=a,b"]) == 1
    assert runs == [
        (3, 3, "é 1.nc", "a,b/0"),
        (3, 3, "b.nc", "a,b/1"),
        (4, (2, 2), "é 1.nc", "a,b/2"),
        (4, (2, 2), "b.nc", "a,b/3"),
    ]
    assert capsys.readouterr().err == "error: these runs failed:\na,b/1 (2 of 4) mesh.domain=3 data.path=b.nc\n"


def test_a_sweep_within_one_job_trains_each_run(ranks, tmp_path):
    small = ["data.pde.grid=[6,5]", "data.pde.samples=3", "model.width=4", "model.depth=1", "train.steps=1"]
    ranks.run(train, *small, "-m", "mesh.domain=4,[2,2]", f"run.dir={tmp_path}")
    assert [OmegaConf.load(tmp_path / name / "config.yaml").mesh.domain for name in "01"] == [4, [2, 2]]
    first, second = (json.loads((tmp_path / name / "summary.json").read_text())["test_rmse"] for name in "01")
    assert first == pytest.approx(second, rel=1e-4)


def helped(capsys, *words):
    assert cli.main([*words, "--help"]) == 0
    return capsys.readouterr().out


def test_the_page_of_keys_is_up_to_date():
    assert key_page.PAGE.read_text(encoding="utf-8") == key_page.page(), "run `make keys`"


def test_every_key_has_a_meaning_and_is_on_the_page():
    page, sections = key_page.page(), [("", Config), ("", PredictConfig), ("", ExplainConfig)]
    for prefix, section in sections:
        for name, field in section.model_fields.items():
            if name in ("predict", "scored"):  # the user types neither
                continue
            assert re.fullmatch(r"[A-Z].*\.", field.description or "", re.DOTALL), f"{prefix}{name} needs a sentence"
            assert f"`{prefix}{name}`" in page or name == "name", f"{prefix}{name} needs a default in configs/"
            if isinstance(field.annotation, type) and issubclass(field.annotation, Keys):
                sections.append((f"{prefix}{name}.", field.annotation))


@pytest.mark.parametrize(
    "words",
    [
        ["model=dit", "task=diffusion", "mesh.domain=[2,3]", "data.split={train:[1979,2015-06]}", "run.dir=é #1 ${a}"],
        ["model._target_=my.Net", "model.size={a:1}", "optimizer._target_=my.SGD", "optimizer.momentum=1e-9"],
    ],
)
def test_help_gives_the_values_of_its_command_line_with_their_meanings(capsys, monkeypatch, tmp_path, words):
    monkeypatch.setenv("COLUMNS", "100")
    listed = helped(capsys, "train", *words).partition("for example):\n")[2]
    assert max(map(len, listed.splitlines())) <= 100
    assert re.search(r"\n  epochs: 20 +# The number of passes", listed)
    write(tmp_path, {"a.yaml": listed.replace("  _target_: null", "  #")})
    assert load_config([str(tmp_path / "a.yaml")]) == load_config(words)


@pytest.mark.parametrize(
    ("command", "shown", "absent"),
    [
        ("predict", ["start=all", "Where forecasts start", "task.members"], "climatology"),
        ("evaluate", ["steps=null", "climatology=null", "report.leads"], "start="),
        ("explain", ["page=explain.html", "short for data.pde.grid"], "checkpoint"),
        ("check", ["channels=null"], "page="),
    ],
)
def test_each_commands_help_lists_its_own_keys(capsys, monkeypatch, command, shown, absent):
    monkeypatch.setenv("COLUMNS", "300")
    text = helped(capsys, command)
    assert all(words in text for words in shown) and absent not in text
