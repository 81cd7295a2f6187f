"""The words that follow a command: overrides, a user's configuration files, and sweeps."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from ...errors import UserError
from .files import SUFFIXES, find_config

# Hydra's grammar gives a meaning to brackets, commas and more, and refuses accents. These values bypass it.
PATHS = (
    "data.path",
    "data.valid_path",
    "data.coarse_path",
    "data.test_path",
    "data.cases",
    "data.surface",
    "train.init_from",
    "run.dir",
    "output",
    "page",
    "table",
    "climatology",
)
MOST_RUNS = 1000


@dataclass(frozen=True)
class Arguments:
    overrides: dict[str, str]  # as typed
    folder: Path | None = None  # of the user's configuration files
    file: Path | None = None  # the main one

    def plus(self, overrides: Mapping[str, str]) -> Self:
        return replace(self, overrides={**self.overrides, **overrides})


def read_arguments(words: Sequence[str], folder: Path | None = None, name: str | None = None) -> Arguments:
    """Sort the words into overrides and a configuration file. `folder` and `name` are those of `-cd` and `-cn`."""
    files, overrides = [], {}
    for word in words:
        key, equals, value = word.partition("=")
        if word.lower().endswith(SUFFIXES) and (not equals or os.path.isfile(word)):  # a folder's name may hold a =
            files.append(word)
        elif equals and not word.startswith("-"):
            overrides[key.lstrip("+") if "." in key else key] = value  # hydra's + matters only to a user's group
        else:
            raise UserError(f"'{word}' is not of the form key=value. `domain-parallel train --help` lists the keys.")
    if len(files) > 1 or (files and name):
        raise UserError("give one configuration file. It may name others in its `defaults` list.")

    folder = folder and folder.expanduser()
    if folder and not os.path.isdir(folder):
        raise UserError(f"{folder} is not a folder of configuration files (looked for {folder.absolute()}).")
    if name := files[0] if files else name:
        name, base = os.path.expanduser(name), Path() if files or not folder else folder
        if not (file := find_config(base, name)) and name != "train":
            raise UserError(f"there is no configuration file {base / name} (looked in {base.absolute()}).")
    else:
        file = folder and (find_config(folder, "train") or find_config(folder, "config"))
    return Arguments(overrides, folder or (file and file.parent), file)


def _parsed(key: str, text: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([f"{key}={text}"])[0]
    except (HydraException, ValueError) as error:
        raise UserError(
            f"cannot parse '{key}={text}'. Lists look like [2,2], sweeps like 0,1 or 'range(0,4)', "
            "and text may need quotes."
        ) from error


def value_of(key: str, text: str) -> object:
    """Read the value of `key=text`."""
    if key not in PATHS:
        if (override := _parsed(key, text)).is_sweep_override():
            raise UserError(f"'{key}={text}' has several values. To run once for each value, add --multirun.")
        return override.value()
    if text == "null":
        return None
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":  # quoted for hydra, out of habit
        text = text[1:-1]
    if not text:
        raise UserError(f"{key} is empty. Give a path, or leave the key out.")
    return text


def sweep(arguments: Arguments) -> list[dict[str, str]]:
    """List the runs of a sweep, each as its values of the keys that are swept."""
    options = {key: _swept(key, text) for key, text in arguments.overrides.items()}
    if not (runs := list(itertools.islice(itertools.product(*options.values()), MOST_RUNS + 1))):
        key = next(key for key in options if not options[key])
        raise UserError(f"'{key}={arguments.overrides[key]}' has no values to sweep over.")
    if len(runs) > MOST_RUNS:
        raise UserError(f"the sweep has more than {MOST_RUNS} runs, which would run one after the other. Narrow it.")
    return [{key: text for key, text in zip(options, run) if text != arguments.overrides[key]} for run in runs]


def _swept(key: str, text: str) -> list[str]:
    if key in PATHS:
        is_one = key == "run.dir" or text.startswith(("'", '"')) or os.path.exists(os.path.expanduser(text))
        return [text] if is_one else text.split(",")
    if not (override := _parsed(key, text)).is_sweep_override():
        return [text]
    try:
        return list(itertools.islice(override.sweep_string_iterator(), MOST_RUNS + 1))
    except (HydraException, ValueError) as error:
        raise UserError(f"cannot sweep over '{key}={text}'. Sweeps look like seed=0,1 or seed='range(0,4)'.") from error
