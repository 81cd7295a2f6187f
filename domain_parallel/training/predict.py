"""One rank's part in `predict`, and what `evaluate` shares with it."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import parallelize
from ..data.io.output import Output
from ..data.io.tables import as_csv
from ..errors import UserError, printable
from ..runtime import job
from .capturing import for_inference
from .config.request import config_for, read_request
from .config.schema import Config
from .report.terminal import Terminal, duration
from .tasks.base import Row, Task
from .tasks.build import build_mesh, check_ranks_agree, open_task
from .tasks.case_scores import as_text
from .tf32 import tf32
from .trained import Trained, load_run
from .weights import own_splits

MOST_PRINTED = 20  # cases


class Opened(NamedTuple):
    config: Config
    task: Task[Any]
    model: nn.Module  # ready for inference
    facts: list[Row]  # which have been printed
    origin: dict[str, str | int]  # where the results come from, as the attributes of a file


def open_run(words: Sequence[str], command: str) -> Opened:
    """Put a trained model on the mesh, beside the data that the command names."""
    with job.together():
        request = read_request(words, command)
        trained = load_run(str(request.own.run.dir), request.own.predict.checkpoint == "best")
        config = config_for(request, trained.config, trained.outline)
    job.set_timeout(config.run.timeout)
    mesh = build_mesh(config)
    with job.together():
        task = open_task(config, mesh, trained)
        model = with_weights(task.build_model(), trained)
    trained.weights.clear()
    check_ranks_agree(task, config)
    model = parallelize(model, mesh, split=own_splits(model, mesh))
    facts = [*task.describe(), ("model", f"{config.model.name}, from step {trained.step:,} of {config.run.dir}")]
    Terminal(silent=job.rank() > 0).rows(facts)
    for text in task.warnings():
        job.warn(text)
        facts.append(("warning", text))
    origin: dict[str, str | int] = {
        "source": f"domain-parallel {version('domain-parallel')}, model {config.model.name}, task {config.task.name}",
        "run_dir": printable(str(Path(str(config.run.dir)).expanduser().absolute())),
        "checkpoint_step": trained.step,
        "input_file": printable(str(task.examples.path)),
        "history": printable(" ".join(["domain-parallel", command, *words])),
    }
    return Opened(config, task, for_inference(model, config, task), facts, origin)


def with_weights(model: nn.Module, trained: Trained) -> nn.Module:
    try:
        model.load_state_dict(trained.weights)
    except RuntimeError as error:
        raise UserError(f"the run's weights do not fit the model. Has its code changed?\n{error}") from error
    return model


def run(words: Sequence[str]) -> None:
    config, task, model, _, origin = open_run(words, "predict")
    terminal, start = Terminal(silent=job.rank() > 0), time.monotonic()
    progress = terminal.progress(0, len(task), "predicting", "example")
    table = Path(config.predict.table).expanduser() if config.predict.table else None
    with Output(table, [table]) if table else nullcontext() as output:
        with torch.no_grad(), tf32(config.train.tf32), progress as show:
            cases = task.predict(model, config.predict.output, origin, lambda done: show(done, None))
        if output:
            output.write_alone(lambda file: file.write_bytes(as_csv(cases or {})))
    if cases:
        terminal.table(as_text(cases, range(min(count := len(cases["case"]), MOST_PRINTED))))
        if table or count > MOST_PRINTED:
            terminal.rows([("forces", str(table or f"of {MOST_PRINTED} of {count:,}; table=FILE.csv writes all"))])
    if count := task.not_finite():
        job.warn(
            f"{count:,} predicted values are not finite, so {config.predict.output} holds infinities or NaN. The model "
            "has diverged: ask for fewer steps, set data.bounds, or fine-tune it with a larger task.steps."
        )
    terminal.rows([("output", f"{config.predict.output}, in {duration(time.monotonic() - start)}")])
