"""The `domain-parallel` command."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

from omegaconf import OmegaConf

from .errors import UserError
from .runtime import job
from .training.config.arguments import MULTIRUN, parse_arguments, sweep
from .training.config.compose import as_path, load_config, on_points, ranks_wanted
from .training.config.request import read_request

TRAIN_HELP = """\
usage: domain-parallel train [CONFIG.yaml] [model=fno|dit|gno|...] [task=regression|forecast|diffusion] [key=value ...]

options:
  -cd, --config-dir FOLDER  your own configuration files (also -cp, --config-path)
  -cn, --config-name NAME   the main one among them
  -m, --multirun            run once for each combination of values such as seed=0,1

examples:
  domain-parallel train mesh.domain=2
  domain-parallel train model=fno task=regression data.path=train.pt data.test_path=test.pt mesh.domain=3
  domain-parallel train model=transolver 'data.path=cars/*.vtu' data.targets=pressure mesh.domain=4
  torchrun --nproc-per-node 8 -m domain_parallel train model=dit task=forecast data.path=t2m.nc 'mesh.domain=[2,4]'

keys and their values (a key inside a section is set as train.epochs=5):
"""
PREDICT_HELP = """\
usage: domain-parallel predict run.dir=FOLDER data.path=FILE output=FILE.nc|FILE.zarr [key=value ...]

Applies the newest checkpoint of a run to a file, which need not hold targets. Any mesh gives the same output.
For points, output may also be a folder, a .npz, .pt, .h5 or .vtu file, or a pattern such as 'out/*.vtu'.

keys:
  mesh.domain=1, mesh.data=1     as for train
  steps=1                        the frames that a forecast predicts, each from the one before
  start=all                      a forecast starts from every time in the file, or with start=last from its end
  coarse=true|false              whether a file to downscale is on the coarse grid; by default its size tells
  seed, task.members, task.sampler_steps, train.batch_size, train.tf32,
  data.positions, data.axes, data.join, data.limit_gb
                                 by default the run's own

examples:
  domain-parallel predict run.dir=runs/darcy data.path=new.pt output=predicted.nc
  domain-parallel predict run.dir=runs/t2m data.path=today.nc start=last steps=24 output=tomorrow.zarr mesh.domain=4
  domain-parallel predict run.dir=runs/cars data.path=new_cars output=predicted
"""
EXPLAIN_HELP = """\
usage: domain-parallel explain [the keys of train] [grid=[721,1440]] [channels=73] [page=explain.html]

Plays one training step on any mesh, in this process and without data, and shows what it holds and sends.
Of data.path only the shapes are read. With mesh.domain=auto it first ranks the meshes of mesh.ranks ranks.

examples:
  domain-parallel explain model=dit 'grid=[721,1440]' channels=73 train.batch_size=1 'mesh.domain=[32,32]'
  domain-parallel explain model=unet data.path=t2m.nc task=forecast mesh.domain=auto mesh.ranks=16 mesh.memory_gb=40
"""
CHECK_HELP = """\
usage: domain-parallel check [the keys of train] [grid=[48,48]] [channels=1]

Runs the model whole and on pieces, on small random inputs, and names the first module that differs.
The exit status is 0 if all agree. Without a mesh it takes two ranks.

examples:
  domain-parallel check model=unet 'mesh.domain=[2,2]'
  domain-parallel check model._target_=my_models.Net channels=3
"""
INSPECT_HELP = """\
usage: domain-parallel inspect FILE [key=value ...]

Shows what a file, a folder or a quoted glob holds, and how `train` with the same keys would read it.

examples:
  domain-parallel inspect t2m.nc
  domain-parallel inspect 'cars/*.vtu' data.targets=pressure
  domain-parallel inspect 'era5/*.nc' task=forecast 'data.inputs=[t2m,orography]'
"""


def parse(arguments: Sequence[str] | None) -> tuple[str, list[str]]:
    """The command, and the words that follow it."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="domain-parallel", description="Train on samples too large for one device.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('domain-parallel')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, purpose) in COMMANDS.items():
        commands.add_parser(name, help=purpose)
    command = parser.parse_args(arguments[:1]).command
    return command, ["--help" if word == "-h" else word for word in arguments[1:]]


def train(words: list[str]) -> None:
    """One rank's part. Each rank reads the configuration itself, because torchrun has no other way."""
    from .training.trainer import run  # a process that only starts the ranks never needs it

    with job.together():
        config = load_config(words)
    run(config)


def plan_runs(words: list[str], started: str) -> list[tuple[list[str], int, str]]:
    """The words, the number of ranks and a title for each run of a sweep. All are checked before the first starts."""
    runs = sweep(words)
    configs = [load_config(own) for own, _ in runs]
    folders = [Path(config.run.dir or f"runs/multirun-{started}") / str(i) for i, config in enumerate(configs)]
    return [
        ([*own, f"run.dir={folder}"], ranks_wanted(config), f"{folder} ({i} of {len(runs)}) {' '.join(swept)}".strip())
        for i, ((own, swept), config, folder) in enumerate(zip(runs, configs, folders), 1)
    ]


def now() -> str:
    return time.strftime("%Y%m%d-%H%M%S")


def train_each(words: list[str]) -> None:
    """One rank's part in a sweep under torchrun, whose ranks serve every run."""
    started = job.collect(now())[0]
    with job.together():
        runs = plan_runs(words, started)
    for own, _, title in runs:
        if job.rank() == 0:
            print(f"\n== {title}", flush=True)
        train(own)


def launch_each(words: list[str]) -> int:
    """A run that fails, as one with too high a learning rate may, does not keep the others from running."""
    failed = []
    for own, ranks, title in plan_runs(words, now()):
        print(f"\n== {title}", flush=True)
        if (status := job.launch(ranks, train, own)) > 128:  # stopped by a signal
            return status
        failed += [title] * bool(status)
    if failed:
        raise UserError("these runs failed:\n" + "\n".join(failed))
    return 0


def train_command(words: list[str]) -> int:
    multirun = any(word in MULTIRUN for word in words)
    if "--help" in words:
        words = [word for word in words if word != "--help"]
        print(f"{TRAIN_HELP}\n{OmegaConf.to_yaml(load_config(sweep(words)[0][0] if multirun else words))}", end="")
        return 0
    if job.is_launched():
        return job.run_rank(train_each if multirun else train, words)
    if multirun:
        return launch_each(words)
    config = load_config(words)
    if config.run.dir and not any(word.startswith("run.dir=") for word in words):
        words = [*words, f"run.dir={config.run.dir}"]  # a file may name it by the clock, which each rank reads anew
    return job.launch(ranks_wanted(config), train, words)


def predict(words: list[str]) -> None:
    """One rank's part."""
    from .training.predict import run

    run(words)


def predict_command(words: list[str]) -> int:
    if "--help" in words:
        print(PREDICT_HELP, end="")
        return 0
    if job.is_launched():
        return job.run_rank(predict, words)
    return job.launch(ranks_wanted(read_request(words).own), predict, words)


def with_shortcuts(words: list[str]) -> list[str]:
    """`grid` and `channels` describe a sample where there is no file."""
    short = [word for word in words if word.partition("=")[0] in ("grid", "channels")]
    words = [f"data.pde.{word}" if word in short else word for word in words]
    if short and load_config(words).data.path:
        raise UserError(f"{short[0]} stands in for a file. Leave it out, or data.path.")
    return words


def explain_command(words: list[str]) -> int:
    if "--help" in words:
        print(EXPLAIN_HELP, end="")
        return 0
    from .training.planning import explain_run

    pages = [word for word in words if word.startswith("page=")]
    page = as_path("page", pages[-1].removeprefix("page=")) if pages else "explain.html"
    config = load_config(with_shortcuts([word for word in words if word not in pages]))
    preface, explanation = explain_run(config, ranks_wanted(config))
    print(f"{preface}{explanation}")
    if page is not None:
        try:
            explanation.write_page(Path(page).expanduser())
        except OSError as error:
            raise UserError(f"cannot write the page {page}: {error.strerror}. Give another with page=.") from error
        print(f"Page: {page}")
    return 0


def check(words: list[str]) -> None:
    """All of it, or one rank's part under torchrun."""
    from .training.planning import check_run

    with job.together():
        config = load_config(with_shortcuts(words))
    if config.mesh.domain in (None, "auto"):
        config.mesh.data = 1 if config.mesh.data == "auto" else config.mesh.data
        ranks = job.size() if job.is_launched() else config.mesh.ranks or 2 * config.mesh.data
        config.mesh.domain = max(1, ranks // config.mesh.data)
    if not check_run(config, not any(word.startswith(("grid=", "data.pde.grid=")) for word in words)):
        raise UserError("the model does not give the same on pieces as whole.")


def check_command(words: list[str]) -> int:
    if "--help" in words:
        print(CHECK_HELP, end="")
    elif job.is_launched():
        return job.run_rank(check, words)
    else:
        check(words)
    return 0


def inspect_command(words: list[str]) -> int:
    from .data.inspection import inspect, inspect_points
    from .data.points.cloud_loading import holds_points

    if "--help" in words:
        print(INSPECT_HELP, end="")
        return 0
    if not words:
        raise UserError(f"inspect needs a file.\n{INSPECT_HELP.splitlines()[0]}")
    if len(words) > 1 and Path(words[1]).exists() and Path(words[1]).suffix == Path(words[0]).suffix:
        raise UserError("inspect takes one path. Put a glob in quotes, so that the shell leaves it alone.")
    words = [words[0] if words[0].startswith("data.path=") else f"data.path={words[0]}", *words[1:]]
    config, arguments = load_config(words), parse_arguments(words)
    chosen = arguments.file or dict(arguments.overrides).keys() & {"model", "task"}
    if on_points(config) or (not chosen and holds_points(config.data)):
        report, readable = inspect_points(config.data, config.task)
        print(report)
        return int(not readable)
    tasks = {f"task={config.task.name}": config.task}
    # Until the user has said otherwise, the file may be meant for either task.
    if not (arguments.file or "task" in dict(arguments.overrides) or config.data.targets or config.data.coarsen > 1):
        tasks["task=forecast"] = load_config([*words, "task=forecast"]).task
    report, readable = inspect(config.data, tasks)
    print(report)
    return int(not readable)


# Each takes the words that follow its name, and returns the exit status.
COMMANDS: dict[str, tuple[Callable[[list[str]], int], str]] = {
    "train": (train_command, "train a model"),
    "predict": (predict_command, "write a trained model's predictions for a data file"),
    "explain": (explain_command, "show what a run would hold and send, on any mesh"),
    "check": (check_command, "compare a model on pieces with the model whole"),
    "inspect": (inspect_command, "show how a data file will be read"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    command, words = parse(arguments)
    try:
        return COMMANDS[command][0](words)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
