"""The words that follow a command: overrides, a user's configuration files, and sweeps."""

import argparse
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from ...errors import UserError
from .files import SUFFIXES, find_config

# Hydra's grammar gives a meaning to brackets, commas and more, and refuses accents. These values bypass it.
PATHS = ("data.path", "data.test_path", "run.dir")
MULTIRUN = ("-m", "--multirun")
MOST_RUNS = 1000


@dataclass(frozen=True)
class Arguments:
    overrides: list[tuple[str, str]]
    folder: Path | None = None  # of the user's configuration files
    file: Path | None = None  # the main one


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.")


def parse_arguments(words: Sequence[str]) -> Arguments:
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", dest="folder", type=Path)
    parser.add_argument("--config-name", "-cn", dest="name")
    options, rest = parser.parse_known_args(list(words))
    files = [word for word in rest if is_config_file(word)]
    overrides = [word.partition("=")[::2] for word in rest if word not in files]
    for word in rest:
        if word not in files and ("=" not in word or word.startswith("-")):
            raise UserError(f"'{word}' is not of the form key=value. `domain-parallel train --help` lists the keys.")
    if len(files) + bool(options.name) > 1:
        raise UserError("give one configuration file. It may name others in its `defaults` list.")

    folder = options.folder and options.folder.expanduser()
    if folder and not os.path.isdir(folder):
        raise UserError(f"{folder} is not a folder of configuration files (looked for {folder.absolute()}).")
    if name := files[0] if files else options.name:
        name, base = os.path.expanduser(name), Path() if files or not folder else folder
        if not (file := find_config(base, name)) and name != "train":
            raise UserError(f"there is no configuration file {base / name} (looked in {base.absolute()}).")
    else:
        file = folder and (find_config(folder, "train") or find_config(folder, "config"))
    return Arguments(overrides, folder or (file and file.parent), file)


def is_config_file(word: str) -> bool:
    """A folder's name may hold an equals sign, as those of sweeps often do."""
    return word.lower().endswith(SUFFIXES) and ("=" not in word or os.path.isfile(word))


def sweep(words: Sequence[str]) -> list[tuple[list[str], list[str]]]:
    """For each combination of the values that are swept: the words of its run, and those among them that vary."""
    options = [values_of(word) for word in words if word not in MULTIRUN]
    runs = list(itertools.islice(itertools.product(*options), MOST_RUNS + 1))
    if len(runs) > MOST_RUNS:
        raise UserError(f"the sweep has more than {MOST_RUNS} runs, which would run one after the other. Narrow it.")
    return [(list(run), [word for word, own in zip(run, options) if len(own) > 1]) for run in runs]


def values_of(word: str) -> list[str]:
    key, equals, value = word.partition("=")
    if not equals or key.startswith("-") or key == "run.dir" or is_config_file(word):
        return [word]
    if key in PATHS:
        whole = value.startswith(("'", '"')) or os.path.exists(os.path.expanduser(value))
        return [word] if whole else [f"{key}={path}" for path in value.split(",")]
    try:
        (override,) = OverridesParser.create().parse_overrides([word])
        if not override.is_sweep_override():
            return [word]
        values = list(itertools.islice(override.sweep_string_iterator(), MOST_RUNS + 1))
    except (HydraException, ValueError) as error:
        raise UserError(f"cannot sweep over '{word}'. Sweeps look like seed=0,1 or seed='range(0,4)'.") from error
    if not values:
        raise UserError(f"'{word}' has no values to sweep over.")
    return [f"{key}={value}" for value in values]
