"""Lists keys with their values and their meanings, for `--help` and for the manual's page of keys."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import yaml

from ...instantiation import literal
from .request import FRESH, KEPT, OWN, SCORING
from .sections import OPEN, TARGETS, Config, ExplainConfig, Keys, PredictConfig
from .values import Values

ORDER = ("model", "task", "data", "mesh", "train", "loss", "optimizer", "schedule", "forces", "report", "run")
TOOLS = {"explain": ("grid", "channels", "page"), "check": ("grid", "channels")}  # their keys besides train's
MEANING_COLUMN = 30
NARROWEST = 60  # columns, however small the terminal is


class Entry(NamedTuple):
    key: str  # dotted, as it is typed
    value: str | None  # in YAML, or None for a section
    meaning: str


def train_entries(values: Values) -> list[Entry]:
    """List the sections and keys of a configuration. A section comes ahead of its keys."""
    names = sorted(values, key=lambda name: ORDER.index(name) if name in ORDER else len(ORDER))
    return list(_entries(Config, {name: values[name] for name in names}))


def _entries(section: type[Keys], values: Values, prefix: str = "") -> Iterator[Entry]:
    for name, value in values.items():
        field = section.model_fields.get(name)
        is_of_class = prefix == "model." and "_target_" in values and name not in ("name", "channels_last")
        if name == "_target_":
            meaning = TARGETS[prefix.removesuffix(".")]
        elif is_of_class or not field:
            meaning = f"An argument of the class or function that `{prefix}_target_` names."
        else:
            meaning = _meaning(section, name)
        if field and isinstance(field.annotation, type) and issubclass(field.annotation, Keys):
            yield Entry(prefix + name, None, meaning)
            if name in OPEN:  # it is a key even where no default names it
                value = {**value, "_target_": value.get("_target_")}
            yield from _entries(field.annotation, value, f"{prefix}{name}.")
        else:
            yield Entry(prefix + name, _as_text(value), meaning)


def command_entries(command: str) -> list[Entry]:
    """List the keys that only this command has, with their defaults."""
    section, names = (ExplainConfig, TOOLS[command]) if command in TOOLS else (PredictConfig, OWN[command])
    defaults = {name: section.model_fields[name].default or None for name in names}
    if command == "evaluate":
        defaults["steps"] = None  # the run's task.rollout
    return [Entry(name, _as_text(defaults[name]), _meaning(section, name)) for name in names]


def shared_keys(command: str) -> list[str]:
    """Say in paragraphs which keys of `train` the command `predict` or `evaluate` takes too."""
    kept = [*KEPT, "data.select", *(SCORING if command == "evaluate" else ())]
    return [
        f"These keys of `train` are not taken from the run, so give those that you need: {_in_words(FRESH)}.",
        f"These are the run's own unless you give them: {_in_words(kept)}.",
        "On another `data.path`, the run's selection of dates, `data.cases` and `data.surface` do not apply. "
        "A `model._target_` or `data._target_` must be named again, since no code is imported that only a checkpoint "
        "names.",
    ]


def train_help(config: Config, width: int) -> str:
    """Lay the configuration out as in a file, with the meanings as comments."""
    lines = [_wrapped("keys and their values here (on the command line, write train.epochs=5 for example):", width)]
    for key, value, meaning in train_entries(literal(config.as_dict())):
        *sections, name = key.split(".")
        if not sections:
            lines.append("")
        lines.append(_row(f"{'  ' * len(sections)}{name}: {value or ''}".rstrip(), meaning, width, "# "))
    return "\n".join(lines)


def command_help(command: str, width: int) -> str:
    """List the keys of a command other than `train`."""
    lines = ["keys and their defaults:"]
    lines += [_row(f"  {key}={value}", meaning, width) for key, value, meaning in command_entries(command)]
    paragraphs = [] if command in TOOLS else shared_keys(command)
    paragraphs.append("The keys of `train` are explained by `domain-parallel train --help`.")
    return "\n\n".join(["\n".join(lines), *(_wrapped(paragraph, width) for paragraph in paragraphs)])


def _meaning(section: type[Keys], name: str) -> str:
    return " ".join((section.model_fields[name].description or "").split())


def _as_text(value: object) -> str:
    """Write a value as YAML on one line. In a list, it gets no marker for the end of a document."""
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf)[1:-2]


def _in_words(keys: Sequence[str]) -> str:
    *others, last = (f"`{key}`" for key in keys)
    return f"{', '.join(others)} and {last}"


def _wrapped(text: str, width: int, indent: str = "") -> str:
    return textwrap.fill(
        text.replace("`", ""),
        max(width, NARROWEST),
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _row(start: str, meaning: str, width: int, mark: str = "") -> str:
    """Put a meaning to the right of `start`, or below it if there is no room."""
    text = _wrapped(meaning, width, " " * MEANING_COLUMN + mark)
    return start + text[len(start) :] if len(start) + 2 <= MEANING_COLUMN else f"{start}\n{text}"
