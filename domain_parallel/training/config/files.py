"""A user's own configuration files, however they were saved, as a source for hydra."""

import io
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...errors import UserError

OURS = "train"  # the name of our own defaults, which a user's file may have as well
ROOT, THEIRS = "_root_", "_user_"  # our defaults and then the user's file; and that file
NAMED = ("model", "task")  # the groups whose keys depend on their `name`
SUFFIXES = (".yaml", ".yml")
MOST_BYTES, MOST_VALUES = 1 << 20, 10_000


class UserConfigs(ConfigSource):
    """The files of a folder. One of them may be the main file, which need only hold what differs from our defaults."""

    def __init__(self, folder: Path, main: Path | None, ours: Mapping[str, Collection[str]], chosen: Mapping[str, str]):
        """`ours` has our own options for each group, and `chosen` those that the command line names."""
        super().__init__("user", f"{self.scheme()}://{folder}")
        self.folder, self.main, self.ours, self.chosen = folder, main, ours, chosen

    @staticmethod
    def scheme() -> str:
        return "user"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return os.path.isdir(self.folder / config_path)

    def is_config(self, config_path: str) -> bool:
        return config_path.removesuffix(".yaml") == ROOT or self._file(config_path) is not None

    def _file(self, config_path: str) -> Path | None:
        name = config_path.removesuffix(".yaml")
        return self.main if name == THEIRS else None if name == OURS else find_config(self.folder, name)

    def load_config(self, config_path: str) -> ConfigResult:
        text, content = "", cast(dict[str, Any], {"defaults": [OURS, *[THEIRS] * bool(self.main), "_self_"]})
        if file := self._file(config_path):
            text = read_text(file)
            content = parsed(text, file)
            if not content and file == self.main:
                raise UserError(f"{file} is empty. Check that it was saved, or leave it out to use the defaults.")
            if "/" not in config_path:
                content = self._as_changes(content, file)
        header = self._get_header_dict(text)
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", OmegaConf.create(content), header)

    def _as_changes(self, content: dict[str, Any], file: Path) -> dict[str, Any]:
        """Our defaults have already chosen from each group, so however a file names a choice, hydra must override."""
        if "hydra" in content:  # hydra would take it, and the command would never see it
            raise UserError(f"{file} has a `hydra` section, which has no effect here. Remove it, and set run.dir.")
        for key in content.keys() & {*self.ours, "train", "run"}:
            if content[key] is None:  # all its lines are comments
                del content[key]
            elif not isinstance(content[key], dict | str if key in self.ours else dict):
                raise UserError(f"{file}: `{key}` must hold indented lines of `key: value`, but is {content[key]!r}.")
        entries, choices = [], {}
        listed = content.pop("defaults", None) or []
        for entry in listed if isinstance(listed, list) else [listed]:
            key, option = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else ("", None)
            if (group := str(key).removeprefix("override ").lstrip("/")) in self.ours:
                choices[group] = option
            elif entry not in (OURS, f"/{OURS}"):
                entries.append(entry)
        for group, options in self.ours.items():
            section = content.get(group)
            if isinstance(section, str):
                choices[group] = content.pop(group)
            elif group in NAMED and section and ("name" in section or "_target_" in section):
                if "_target_" in section and section.get("name") not in options:
                    choices.setdefault(group, "custom")
                elif "name" in section:
                    choices[group] = section["name"]
                if self.chosen.get(group, choices[group]) != choices[group]:
                    del content[group]  # the keys of another model or task than the one to run
            if group in choices and choices[group] not in (known := [*options, *self.list(group, ObjectType.CONFIG)]):
                raise UserError(f"{file}: there is no {group}={choices[group]}. Choose from: {', '.join(known)}.")
        overrides = [{f"override {group}": option} for group, option in choices.items()]
        return {"defaults": [*entries, *["_self_"] * ("_self_" not in entries), *overrides], **content}

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        paths = sorted((self.folder / config_path).glob("*"))
        if results_filter == ObjectType.GROUP:
            return [path.name for path in paths if path.is_dir()]
        return [path.stem for path in paths if path.suffix in SUFFIXES]


def find_config(folder: Path, name: str) -> Path | None:
    names = [name] if name.lower().endswith(SUFFIXES) else [name + suffix for suffix in SUFFIXES]
    return next((folder / name for name in names if os.path.isfile(folder / name)), None)


def read_text(file: Path) -> str:
    try:
        with open(file, "rb") as stream:
            raw = stream.read(MOST_BYTES + 1)
        if len(raw) > MOST_BYTES:
            raise UserError(f"{file} is too large for a configuration. Data is given as data.path=...")
        try:
            text = raw.decode(json.detect_encoding(raw))  # by the byte-order mark, or by where the zero bytes are
        except UnicodeDecodeError:
            text = raw.decode("cp1252")  # what Windows programs save as "ANSI"
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {file} as text: {getattr(error, 'strerror', None) or error}.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _move_choices_to_defaults(content: dict[Any, Any]) -> None:
    """Beside `model.width: 32`, turn `model: dit` into an entry of `defaults`, or the section would replace it."""
    for group in dict.fromkeys(str(key).partition(".")[0] for key in content if "." in str(key)):
        if isinstance(content.get(group), str):
            listed = content.get("defaults") or []
            content["defaults"] = [*(listed if isinstance(listed, list) else [listed]), {group: content.pop(group)}]


def parsed(text: str, file: Path) -> dict[str, Any]:
    """With keys such as `train.epochs` nested."""
    try:
        nodes = [yaml.compose(text, yaml.SafeLoader)]
        for node in nodes:  # with aliases, a few lines can stand for millions of values, or for themselves
            if isinstance(node, yaml.CollectionNode):
                nodes += [item[1] if isinstance(item, tuple) else item for item in node.value]
            if len(nodes) > MOST_VALUES:
                raise UserError(f"{file} stands for more than {MOST_VALUES:,} values, too many for a configuration.")
        loaded = OmegaConf.load(io.StringIO(text))
        if not isinstance(loaded, DictConfig):
            raise OSError
        content = cast(dict[Any, Any], OmegaConf.to_container(loaded))
        _move_choices_to_defaults(content)
        nested = OmegaConf.create({key: value for key, value in content.items() if "." not in str(key)})
        for key in (key for key in content if "." in str(key)):
            OmegaConf.update(nested, str(key), content[key])
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        raise UserError(
            f"{file}{f', line {mark.line + 1}' if mark else ''}: {str(problem).splitlines()[0]}. Write `key: value`, "
            "indent with spaces, and put text with special characters, such as a Windows path, in single quotes."
        ) from error
    except OmegaConfBaseException as error:
        raise UserError(f"{file}: cannot understand {error.full_key}: {str(error).splitlines()[0]}") from error
    except OSError as error:  # omegaconf's word for a file that holds one value
        raise UserError(f"{file} must hold lines of the form `key: value`.") from error
    return cast(dict[str, Any], OmegaConf.to_container(nested))
