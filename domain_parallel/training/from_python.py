"""`train`: the command from a script or a notebook."""

import pickle
import sys
import tempfile
from pathlib import Path

import cloudpickle  # takes along the classes of a notebook or a script

from .._torch.private import pytree
from ..comm.environment import is_launched
from ..errors import UserError
from ..runtime import job, launcher
from ..runtime.signals import Stopped
from . import trainer
from .config.compose import load_config
from .config.schema import Config, ranks_wanted
from .folder import default_path

MAIN = "__main__."


def train(*overrides: str) -> Path:
    """Do what `domain-parallel train` does with these words, and return the run's folder.

    In a job of several ranks, all call it. Elsewhere it starts as many as the mesh needs, which get copies of what
    a `_target_` such as `__main__.MyLoss` names. A fault in the keys or the data raises `UserError`.
    """
    config = load_config([str(word) for word in overrides])
    try:
        if is_launched() or job.size() > 1 or ranks_wanted(config) == 1:
            launcher.join()
            return trainer.run(config)
        return _on_new_ranks(config.replace(run=config.run.replace(dir=config.run.dir or default_path(config))))
    except Stopped as stop:
        raise KeyboardInterrupt(stop.note) from None


def _on_new_ranks(config: Config) -> Path:
    texts = (leaf for leaf in pytree.tree_leaves(config.as_dict()) if isinstance(leaf, str) and leaf.startswith(MAIN))
    names, main = {text.split(".")[1] for text in texts}, vars(sys.modules["__main__"])
    definitions = cloudpickle.dumps({name: main[name] for name in names & main.keys()})
    with tempfile.TemporaryDirectory() as folder, launcher.without_main():
        status = launcher.launch(
            ranks_wanted(config), _in_new_rank, config, definitions, file := Path(folder) / "error"
        )
        if file.exists():
            raise pickle.loads(file.read_bytes())
    if status > 128:
        raise KeyboardInterrupt
    if status:
        raise RuntimeError(f"the ranks that train started ended with status {status}. Their output says why.")
    return Path(str(config.run.dir)).expanduser()


def _in_new_rank(config: Config, definitions: bytes, file: Path) -> None:
    vars(sys.modules["__main__"]).update(pickle.loads(definitions))
    try:
        trainer.run(config)
    except UserError as error:
        file.with_name(str(job.rank())).write_bytes(pickle.dumps(error))
        file.with_name(str(job.rank())).rename(file)
        raise
