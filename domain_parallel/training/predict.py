"""One rank's part in `predict`."""

import time
from collections.abc import Sequence

import torch

from .. import parallelize
from ..errors import UserError
from ..runtime import job
from .capturing import for_inference
from .config.request import config_for, read_request
from .report.terminal import Terminal, duration
from .tasks.build import build_mesh, check_ranks_agree, open_task
from .tf32 import tf32
from .trained import load_run
from .weights import own_splits


def run(words: Sequence[str]) -> None:
    with job.together():
        request = read_request(words)
        trained = load_run(str(request.own.run.dir))
        config = config_for(request, trained.config)
    job.set_timeout(config.run.timeout)
    mesh = build_mesh(config)
    with job.together():
        task = open_task(config, mesh, trained)
        model = task.build_model()
        try:
            model.load_state_dict(trained.weights)
        except RuntimeError as error:
            raise UserError(f"the run's weights do not fit the model. Has its code changed?\n{error}") from error
    trained.weights.clear()
    check_ranks_agree(task, config)
    model = parallelize(model, mesh, split=own_splits(model, mesh))

    terminal, start = Terminal(silent=job.rank() > 0), time.monotonic()
    terminal.rows([*task.describe(), ("model", f"{config.model.name}, from step {trained.step:,} of {config.run.dir}")])
    progress = terminal.progress(0, len(task), "predicting", "example")
    with torch.no_grad(), tf32(config.train.tf32), progress as show:
        task.predict(for_inference(model, config, task), config.predict.output, lambda done: show(done, None))
    terminal.rows([("output", f"{config.predict.output}, in {duration(time.monotonic() - start)}")])
