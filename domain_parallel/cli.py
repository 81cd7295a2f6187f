"""The `domain-parallel` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from omegaconf import OmegaConf

from .comm import job
from .training.config import load_config, ranks_wanted

EXAMPLES = """\
examples:
  domain-parallel train mesh.domain=2
  domain-parallel train model=fno task=regression data.path=train.pt data.test_path=test.pt mesh.domain=3
  torchrun --nproc-per-node 8 -m domain_parallel train model=dit task=forecast data.path=t2m.nc 'mesh.domain=[2,4]'
"""


def parse(arguments: Sequence[str] | None) -> list[str]:
    """The overrides of the `train` command."""
    parser = argparse.ArgumentParser(prog="domain-parallel", description="Train on samples too large for one device.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('domain-parallel')}")
    train = parser.add_subparsers(dest="command", required=True).add_parser(
        "train", help="train a model", usage="%(prog)s [key=value ...]", add_help=False
    )
    train.add_argument("overrides", nargs="*")
    train.add_argument("-h", "--help", action="store_true")
    options, unknown = parser.parse_known_args(arguments)
    return [*options.overrides, *unknown, *["--help"] * options.help]


def train(overrides: list[str]) -> None:
    """One rank's part. Each rank reads the configuration itself, because torchrun has no other way."""
    from .training.trainer import run  # a process that only starts the ranks never needs it

    with job.together():
        config = load_config(overrides)
    run(config)


def main(arguments: Sequence[str] | None = None) -> int:
    overrides = parse(arguments)
    if job.is_launched() and "--help" not in overrides:
        return job.run_rank(train, overrides)
    try:
        config = load_config([override for override in overrides if override != "--help"])
    except job.UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    if "--help" in overrides:
        print("usage: domain-parallel train [model=fno|dit|unet|...] [task=regression|forecast] [key=value ...]\n")
        print(f"{EXAMPLES}\nkeys and their values (a key inside a section is set as train.epochs=5):\n")
        print(OmegaConf.to_yaml(config), end="")
        return 0
    return job.launch(ranks_wanted(config), train, overrides)
