"""A user's own configuration files, however they were saved, as a source for hydra."""

import io
import os
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import cast

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...data.io.tables import encoding_of
from ...errors import UserError
from .schema import Values

PACKAGE = "domain_parallel.configs"
OURS, THEIRS = "train", "_user_"  # our defaults, whose name a user's file may have too; the last entry of their list
GROUPS = ("model", "task", "data", "mesh", "optimizer")
NAMED = ("model", "task")  # the groups whose keys depend on their `name`
SUFFIXES = (".yaml", ".yml")
MOST_BYTES, MOST_VALUES = 1 << 20, 10_000


def find_config(folder: Path, name: str) -> Path | None:
    names = [name] if name.lower().endswith(SUFFIXES) else [name + suffix for suffix in SUFFIXES]
    return next((folder / name for name in names if os.path.isfile(folder / name)), None)


def options_of(group: str, folder: Path | None = None) -> list[str]:
    """List what a group offers: our files, and those in the user's `folder`."""
    folders = filter(None, [Path(str(resources.files(PACKAGE))), folder])
    return sorted({path.stem for root in folders for path in (root / group).glob("*") if path.suffix in SUFFIXES})


def check_option(group: str, option: object, folder: Path | None, where: str = "") -> None:
    if option not in (options := options_of(group, folder)):
        raise UserError(f"{where}there is no {group}={option}. Choose from: {', '.join(options)}.")


class UserConfigs(FileConfigSource):
    """The files of a folder. One of them may be the main file, which need only hold what differs from our defaults."""

    def __init__(self, folder: Path, main: Path | None, chosen: Mapping[str, str]) -> None:
        """`chosen` has the options that the command line names."""
        super().__init__("user", f"file://{folder}")
        self.folder, self.main, self.chosen = folder, main, chosen

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def _file(self, config_path: str) -> Path | None:
        name = config_path.removesuffix(".yaml")
        return {THEIRS: self.main, OURS: None}.get(name, find_config(self.folder, name))

    def load_config(self, config_path: str) -> ConfigResult:
        file = cast(Path, self._file(config_path))
        text = read_text(file)
        try:
            content = parsed(text, file)
            if not content and file == self.main:
                raise UserError(f"{file} is empty. Check that it was saved, or leave it out to use the defaults.")
            content = nested(content, file) if "/" in config_path else self._as_changes(content, file)
        except OmegaConfBaseException as error:
            raise UserError(f"{file}: cannot understand {error.full_key}: {str(error).splitlines()[0]}") from error
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content), self._get_header_dict(text))

    def _as_changes(self, content: Values, file: Path) -> Values:
        """Turn each choice from a group, however written, into an `override`: our defaults have chosen already."""
        entries, choices = [], {}
        listed = content.pop("defaults", None) or []
        for entry in listed if isinstance(listed, list) else [listed]:
            key, option = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else ("", None)
            if (group := str(key).removeprefix("override ").lstrip("/")) in GROUPS:
                choices[group] = option
            elif entry not in (OURS, f"/{OURS}"):
                entries.append(entry)
        if isinstance(content.get("loss"), str):
            content["loss"] = {"name": content["loss"]}
        for key in content.keys() & {*GROUPS, "train", "run", "loss", "schedule", "forces", "report"}:
            if content[key] is None:  # all its lines are comments
                del content[key]
            elif key in GROUPS and isinstance(content[key], str):
                choices[key] = content.pop(key)
            elif not isinstance(content[key], dict):
                raise UserError(f"{file}: `{key}` must hold indented lines of `key: value`, but is {content[key]!r}.")
        if "hydra" in (content := nested(content, file)):  # hydra would take it, and the command would never see it
            raise UserError(f"{file} has a `hydra` section, which has no effect here. Remove it, and set run.dir.")
        for group in NAMED:
            section = content.get(group, {})
            if "_target_" in section and section.get("name") not in options_of(group):
                choices.setdefault(group, "custom")
            elif "name" in section:
                choices[group] = section["name"]
            else:
                continue
            if self.chosen.get(group, choices[group]) != choices[group]:
                del content[group]  # the keys of another model or task than the one to run
        if "_self_" not in entries:
            entries.append("_self_")
        for group, option in choices.items():
            check_option(group, option, self.folder, f"{file}: ")
            entries.append({f"override {group}": option})
        return {"defaults": entries, **content}


def read_text(file: Path) -> str:
    try:
        with open(file, "rb") as stream:
            raw = stream.read(MOST_BYTES + 1)
        if len(raw) > MOST_BYTES:
            raise UserError(f"{file} is too large for a configuration. Data is given as data.path=...")
        if not (encoding := encoding_of(raw)):
            raise UserError(f"cannot read {file} as text. Save it as UTF-8.")
        return raw.decode(encoding)
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {file} as text: {getattr(error, 'strerror', None) or error}.") from error


def parsed(text: str, file: Path) -> Values:
    try:
        nodes = [root := yaml.compose(text, yaml.SafeLoader)]
        if root and root.tag not in ("tag:yaml.org,2002:map", "tag:yaml.org,2002:null"):
            raise UserError(f"{file} must hold lines of the form `key: value`.")
        for node in nodes:  # with aliases, a few lines can stand for millions of values, or for themselves
            if isinstance(node, yaml.CollectionNode):
                nodes += [item[1] if isinstance(item, tuple) else item for item in node.value]
            if len(nodes) > MOST_VALUES:
                raise UserError(f"{file} stands for more than {MOST_VALUES:,} values, too many for a configuration.")
        return cast(Values, OmegaConf.to_container(OmegaConf.load(io.StringIO(text))))
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        raise UserError(
            f"{file}{f', line {mark.line + 1}' if mark else ''}: {str(problem).splitlines()[0]}. Write `key: value`, "
            "indent with spaces, and put text with special characters, such as a Windows path, in single quotes."
        ) from error


def nested(content: Values, file: Path) -> Values:
    """Move keys such as `train.epochs` into their sections."""
    config = OmegaConf.create({key: value for key, value in content.items() if "." not in str(key)})
    for key in (key for key in content if "." in str(key)):
        if isinstance(content.get(section := str(key).partition(".")[0]), str):
            raise UserError(f"{file}: `{key}` would replace `{section}`. Choose that in the `defaults` list.")
        OmegaConf.update(config, str(key), content[key])
    return cast(Values, OmegaConf.to_container(config))
