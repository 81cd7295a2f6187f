"""`python tests/key_page.py`, or `make keys`, writes docs/command/keys.md from the typed configuration."""

import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from domain_parallel.training.config.compose import defaults_for
from domain_parallel.training.config.files import NAMED, options_of
from domain_parallel.training.config.listing import Entry, command_entries, shared_keys, train_entries

PAGE = Path(__file__).parents[1] / "docs" / "command" / "keys.md"
INTRODUCTION = """\
# All keys

This page lists every key of the `domain-parallel` command, with its default and its meaning. Give a key on the command
line, as in `train.epochs=5`, or in [a configuration file](training.md#configuration-files). A default of `null` means
that the key is not set, and its meaning then says what happens.

`domain-parallel train --help` prints the same list with the values that your command line would use, and
[Training](training.md) explains the keys by example.

<!-- Written by `make keys` from domain_parallel/training/config/sections.py and configs/. Edit those instead. -->"""


def entries_for(model: str = "fno", task: str = "regression") -> list[Entry]:
    return train_entries(defaults_for({"model": {"name": model}, "task": {"name": task}}))


def paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def table(entries: Iterable[Entry]) -> str:
    rows = [f"| `{key}` | {f'`{value}`' if value else 'by model'} | {meaning} |" for key, value, meaning in entries]
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows])


def options(group: str) -> Iterator[str]:
    """Yield a part for each model or each task."""
    for option in options_of(group):
        entries = {entry.key: entry for entry in entries_for(**{group: option})}
        keys = [key for key in entries if key.startswith(f"{group}.") and key != f"{group}.name"]
        if group == "model":
            keys.append("optimizer.lr")
        yield f"### `{group}={option}`"
        yield table(entries[key] for key in keys) if keys else "It has no keys of its own."


def train_parts() -> Iterator[str]:
    entries = [entry._replace(value="") if entry.key == "optimizer.lr" else entry for entry in entries_for()]

    def keys_in(section: str) -> list[Entry]:
        return [entry for entry in entries if entry.value is not None and entry.key.rpartition(".")[0] == section]

    choices = [entry._replace(key=group) for group in NAMED for entry in keys_in(group) if entry.key == f"{group}.name"]
    yield "## Keys outside the sections"
    yield table([*choices, *keys_in("")])
    for section in (entry for entry in entries if entry.value is None):
        yield f"## `{section.key}`"
        yield paragraph(section.meaning)
        yield from options(section.key) if section.key in NAMED else [table(keys_in(section.key))]


def command_parts() -> Iterator[str]:
    for command in ("predict", "evaluate"):
        yield f"## The command `{command}`"
        yield table(command_entries(command))
        yield from map(paragraph, shared_keys(command))
    yield "## The command `explain`"
    yield "It takes all keys of `train`, and these. So does `check`, which has no `page`."
    yield table(command_entries("explain"))


def page() -> str:
    return "\n\n".join([INTRODUCTION, *train_parts(), *command_parts()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
