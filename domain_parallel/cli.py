"""The `domain-parallel` command."""

import argparse
import re
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from .comm.environment import is_launched
from .errors import UserError
from .runtime import job, launcher
from .training.config.arguments import Arguments, read_arguments, sweep, value_of
from .training.config.compose import load_config
from .training.config.files import SUFFIXES
from .training.config.listing import command_help, train_help
from .training.config.request import read_request
from .training.config.schema import Config, on_points, ranks_wanted, validates
from .training.config.sections import ExplainConfig

TRAIN_HELP = """\
[CONFIG.yaml] [model=fno|dit|gno|...] [task=regression|forecast|diffusion] [key=value ...]

examples:
  domain-parallel train mesh.domain=2
  domain-parallel train model=fno task=regression data.path=train.pt data.test_path=test.pt mesh.domain=3
  domain-parallel train model=transolver 'data.path=cars/*.vtu' data.targets=pressure mesh.domain=4
  torchrun --nproc-per-node 8 -m domain_parallel train model=dit task=forecast data.path=t2m.nc 'mesh.domain=[2,4]'"""
PREDICT_HELP = """\
run.dir=FOLDER data.path=FILE output=FILE.nc|FILE.zarr [key=value ...]

Applies a trained run to a file, which need not hold targets. Any device mesh gives the same output.

examples:
  domain-parallel predict run.dir=runs/darcy data.path=new.pt output=predicted.nc
  domain-parallel predict run.dir=runs/t2m data.path=today.nc start=last steps=24 output=tomorrow.zarr mesh.domain=4
  domain-parallel predict run.dir=runs/cars data.path=new_cars output=predicted"""
EVALUATE_HELP = """\
run.dir=FOLDER [data.path=FILE] [output=FILE.nc|FILE.zarr] [key=value ...]

Scores a run on a file, or else on its own test split: RMSE, bias and ACC, and for ensembles CRPS and spread,
by channel and lead time, beside those of the baselines. Any device mesh gives the same scores.

examples:
  domain-parallel evaluate run.dir=runs/t2m output=scores.nc
  domain-parallel evaluate run.dir=runs/t2m data.path=2020.nc steps=40 output=2020.zarr page=2020.html mesh.domain=4"""
EXPLAIN_HELP = """\
[the keys of train] [grid=[721,1440]] [channels=73] [page=explain.html]

Plays one training step on any device mesh, in this process and without data, and shows what it holds and sends.
Of data.path only the shapes are read. With mesh.domain=auto it first compares the ways to use mesh.ranks ranks.

examples:
  domain-parallel explain model=dit 'grid=[721,1440]' channels=73 train.batch_size=1 'mesh.domain=[32,32]'
  domain-parallel explain model=unet data.path=t2m.nc task=forecast mesh.domain=auto mesh.ranks=16 mesh.memory_gb=40"""
CHECK_HELP = """\
[the keys of train] [grid=[48,48]] [channels=1]

Runs the model whole and on pieces, on small random inputs, and names the first module that differs.
The exit status is 0 if all agree. Without mesh.domain it takes two ranks.

examples:
  domain-parallel check model=unet 'mesh.domain=[2,2]'
  domain-parallel check model._target_=my_models.Net channels=3"""
INSPECT_HELP = """\
FILE|CONFIG.yaml [key=value ...]

Shows what a file, a folder or a quoted glob holds, and how `train` with the same keys would read it.

examples:
  domain-parallel inspect t2m.nc
  domain-parallel inspect forecast.yaml
  domain-parallel inspect 'cars/*.vtu' data.targets=pressure
  domain-parallel inspect 'era5/*.nc' task=forecast 'data.inputs=[t2m,orography]'"""


class CommandParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.")


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    """Read the command and its flags. All else that follows the command is left in `words`."""
    parser = argparse.ArgumentParser(prog="domain-parallel", description="Train on samples too large for one device.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('domain-parallel')}")
    commands = parser.add_subparsers(dest="command", required=True, parser_class=CommandParser)
    for run, purpose, usage in (
        (train, "train a model", TRAIN_HELP),
        (predict, "write a trained model's predictions for a data file", PREDICT_HELP),
        (evaluate, "score a trained model by channel and lead time", EVALUATE_HELP),
        (explain, "show what a run would hold and send, on any device mesh", EXPLAIN_HELP),
        (check, "compare a model on pieces with the model whole", CHECK_HELP),
        (inspect, "show how a data file will be read", INSPECT_HELP),
    ):
        own = commands.add_parser(
            run.__name__, help=purpose, usage=f"%(prog)s {usage}", add_help=False, allow_abbrev=False
        )
        own.set_defaults(run=run, parser=own)
        own.add_argument("-h", "--help", action="store_true", help="show this text")
        if run not in (predict, evaluate):
            folder_flags = "-cd", "--config-dir", "-cp", "--config-path"
            own.add_argument(*folder_flags, dest="folder", type=Path, help="your own configuration files")
            own.add_argument("-cn", "--config-name", dest="name", help="the main one among them")
        if run is train:
            own.add_argument("-m", "--multirun", action="store_true", help="run each combination of values: seed=0,1")
    options, rest = parser.parse_known_args(words)
    options.words = rest
    return options


def arguments_of(options: argparse.Namespace) -> Arguments:
    return read_arguments(options.words, options.folder, options.name)


def plan_runs(options: argparse.Namespace) -> list[tuple[Config, str]]:
    """Check and list the runs to train, each with a title if it is part of a sweep. All ranks of a job call this."""
    started, runs = job.collect(time.strftime("%Y%m%d-%H%M%S"))[0], []
    with job.together():
        arguments = arguments_of(options)
        if not options.multirun:
            return [(load_config(arguments), "")]
        for index, swept in enumerate(combinations := sweep(arguments)):
            folder = Path(load_config(arguments.plus(swept)).run.dir or f"runs/multirun-{started}") / str(index)
            title = " ".join([f"{folder} ({index + 1} of {len(combinations)})", *map("=".join, swept.items())])
            runs.append((load_config(arguments.plus(swept | {"run.dir": str(folder)})), title))
    return runs


def train(options: argparse.Namespace) -> int:
    """Start each run's ranks. One that fails, as with too high a learning rate, does not keep the next from running."""
    if is_launched():
        return launcher.run_rank(train_all, options)
    failed = []
    for config, title in plan_runs(options):
        status = launcher.launch(ranks_wanted(config), train_one, config, title)
        if status > 128 or not title:  # stopped by a signal, or no sweep
            return status
        if status:
            failed.append(title)
    if failed:
        raise UserError("these runs failed:\n" + "\n".join(failed))
    return 0


def train_all(options: argparse.Namespace) -> None:
    """Do one rank's part under torchrun, whose ranks serve every run."""
    for config, title in plan_runs(options):
        train_one(config, title)


def train_one(config: Config, title: str) -> None:
    from .training.trainer import run  # a process that only starts the ranks never needs it

    if title and job.rank() == 0:
        print(f"\n== {title}", flush=True)
    run(config)


def predict(options: argparse.Namespace) -> int:
    from .training.predict import run

    return with_trained_run(run, options)


def evaluate(options: argparse.Namespace) -> int:
    from .training.evaluate import run

    return with_trained_run(run, options)


def with_trained_run(run: Callable[[Sequence[str]], None], options: argparse.Namespace) -> int:
    if is_launched():
        return launcher.run_rank(run, options.words)
    return launcher.launch(ranks_wanted(read_request(options.words, options.command).own), run, options.words)


def with_shortcuts(arguments: Arguments) -> Arguments:
    """Spell out `grid` and `channels`, which describe a sample where there is no file."""
    short = {key: f"data.pde.{key}" for key in ("grid", "channels")}
    spelled = replace(arguments, overrides={short.get(key, key): text for key, text in arguments.overrides.items()})
    for key, text in arguments.overrides.items():
        if key in short and load_config(spelled).data.path:
            raise UserError(f"{key}={text} stands in for a file. Leave it out, or data.path.")
    return spelled


def explain(options: argparse.Namespace) -> int:
    from .training.planning import explain_run

    arguments = arguments_of(options)
    page = value_of("page", arguments.overrides.pop("page", str(ExplainConfig().page)))
    config = load_config(with_shortcuts(arguments))
    preface, explanation = explain_run(config, ranks_wanted(config))
    print(f"{preface}{explanation}")
    if isinstance(page, str):
        try:
            explanation.write_page(Path(page).expanduser())
        except OSError as error:
            raise UserError(f"cannot write the page {page}: {error.strerror}. Give another with page=.") from error
        print(f"Page: {page}")
    return 0


def check(options: argparse.Namespace) -> int:
    from .training.planning import check_run

    def run() -> None:
        with job.together():
            config = load_config(arguments := with_shortcuts(arguments_of(options)))
        if not check_run(config, is_small="data.pde.grid" not in arguments.overrides):
            raise UserError("the model does not give the same on pieces as whole.")

    if is_launched():
        return launcher.run_rank(run)
    run()  # which starts ranks of its own
    return 0


def inspect(options: argparse.Namespace) -> int:
    from .data import inspection
    from .data.points.cloud_loading import holds_points

    if not (options.words or options.folder or options.name):
        raise UserError(f"inspect needs a file.\n{options.parser.format_usage().splitlines()[0]}")
    path, *words = options.words or [""]
    if words and Path(words[0]).exists() and Path(words[0]).suffix == Path(path).suffix:
        raise UserError("inspect takes one path. Put a glob in quotes, so that the shell leaves it alone.")
    is_data = path and not path.lower().endswith(SUFFIXES) and (Path(path).exists() or not re.match(r"[\w.]+=", path))
    arguments = read_arguments(
        [f"data.path={path}", *words] if is_data else options.words, options.folder, options.name
    )
    config, has_task = load_config(arguments), arguments.file or "task" in arguments.overrides
    if on_points(config) or (not has_task and "model" not in arguments.overrides and holds_points(config.data)):
        report, readable = inspection.inspect_points(config.data, config.task)
    else:
        tasks = {f"task={config.task.name}": config.task}
        if not (has_task or config.data.targets or config.data.coarsen > 1):  # the file may be meant for either task
            tasks["task=forecast"] = load_config(arguments.plus({"task": "forecast"})).task
        report, readable = inspection.inspect(config.data, tasks, validates(config))
    print(report)
    return int(not readable)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = parse(arguments)
        if not options.help:
            return options.run(options)
        options.parser.print_help()
        width = shutil.get_terminal_size().columns
        if options.run is train:
            print(f"\n{train_help(plan_runs(options)[0][0], width)}")
        elif options.run is not inspect:
            print(f"\n{command_help(options.command, width)}")
        return 0
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
