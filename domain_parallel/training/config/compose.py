"""Composes a run's configuration with hydra: our defaults, then the user's files, then the command line."""

import difflib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, cast

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...errors import UserError
from ...instantiation import literal
from .arguments import PATHS, Arguments, read_arguments, value_of
from .files import GROUPS, NAMED, OURS, PACKAGE, UserConfigs, check_option, options_of
from .schema import OPEN, Config, Values, validated

# These are replaced whole, not merged, and null empties them.
TABLES = ("data.split", "data.select", "data.bounds", "loss.weights", "forces.directions", "schedule", "callbacks")
SECTIONS = ("loss", "schedule", "callbacks")  # which may be given whole, also with hydra's +


def load_config(given: Arguments | Sequence[str]) -> Config:
    """Compose and check the configuration for what follows a command."""
    arguments = given if isinstance(given, Arguments) else read_arguments(given)
    folder, where = arguments.folder, f" in {arguments.file or arguments.folder}" if arguments.folder else ""
    choices = {"model": "custom"} if "model._target_" in arguments.overrides else {}
    changes, parsed = dict[str, str](), dict[str, object]()
    for key, text in arguments.overrides.items():
        if key in GROUPS:
            check_option(key, text, folder)
        if key in GROUPS or (folder and key not in ("run", "train") and options_of(key.lstrip("+"), folder)):
            choices[key] = text
        elif (key := key.lstrip("+") if key.lstrip("+") in SECTIONS else key) != "loss":
            changes[key] = text
        elif isinstance(keys := value_of(key, text), dict):
            parsed |= {f"loss.{name}": value for name, value in keys.items()}
            changes |= dict.fromkeys(parsed, text)
        else:
            changes["loss.name"] = text
    words = [f"{group}={option}" for group, option in choices.items()]
    values = _composed(words, UserConfigs(folder, arguments.file, choices), where) if folder else _defaults(*words)

    defaults = defaults_for(values, where)  # a user's files may be incomplete, and do not decide which keys exist
    values, known = merged(defaults, values), list(leaves(defaults))
    settable = [
        key for key in known if key not in ("model.name", "task.name")
    ]  # those are set by choosing from a group
    targets = {*leaves(values), *changes, *known}
    opened = [
        section
        for section in ("model", *OPEN)
        if f"{section}._target_" in targets and (section != "model" or "model._target_" in known)
    ]
    prefixes = tuple(f"{key}." for key in (*opened, *settable))
    for key in changes:
        if key == "model.name" or not f"{key}.".startswith(prefixes):
            raise _unknown_key(key, settable)
    for key in leaves(values):
        if key not in known and not key.startswith(prefixes):
            raise _unknown_key(key, settable, where)

    try:
        config = OmegaConf.create(values)
        if "callbacks._target_" in changes and not isinstance(values["callbacks"], dict):
            config.callbacks = None  # the file's list gives way
        for key, text in changes.items():
            value = parsed[key] if key in parsed else value_of(key, text)
            if key in TABLES:
                OmegaConf.update(config, key, {} if value is None else value, merge=False)
            else:
                OmegaConf.update(config, key, literal(value) if key in PATHS else value)
        for given, other in (("loss.name", "loss._target_"), ("loss._target_", "loss.name")):
            if (
                given in changes and other not in changes and OmegaConf.select(config, other)
            ):  # the file's loss gives way
                OmegaConf.update(config, other, None)
        return validated(cast(Values, OmegaConf.to_container(config, resolve=True)))
    except (OmegaConfBaseException, ValueError) as error:
        culprit = getattr(error, "full_key", "the keys")
        raise UserError(f"cannot work out {culprit}{where}: {str(error).splitlines()[0]}") from error


def _composed(choices: Sequence[str], user: UserConfigs | None = None, where: str = "") -> Values:
    with initialize_config_module(PACKAGE, version_base="1.3"):
        if user:
            GlobalHydra.instance().config_loader().get_sources().insert(0, user)
        try:
            return cast(Values, OmegaConf.to_container(compose(OURS, list(choices))))
        except RecursionError as error:
            raise UserError(f"the `defaults`{where} lead back to the file that names them.") from error
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            what = f"'{' '.join(choices)}' and the keys" if choices else "the keys"
            problem = (str(error) or str(error.__context__)).splitlines()[0]
            raise UserError(f"cannot apply {what}{where}: {problem.rstrip('.')}.") from error


@functools.cache
def _defaults(*choices: str) -> Values:
    """Compose our own files, once: hydra takes a tenth of a second, and a sweep asks again and again."""
    return _composed(choices)


def defaults_for(values: Values, where: str = "") -> Values:
    """Return our defaults for the model and the task that `values` describe."""
    choices = []
    for group in NAMED:
        section, options = values[group] if isinstance(values.get(group), dict) else {}, options_of(group)
        if section.get("name") in options:
            choices.append(f"{group}={section['name']}")
        elif "_target_" in section and "custom" in options:
            choices.append(f"{group}=custom")
        else:
            raise UserError(f"the {group}{where} needs a `name`, which is one of: {', '.join(options)}.")
    return _defaults(*choices)


def merged(default: Any, value: Any) -> Any:
    """Complete `value` with what it lacks of `default`. Unlike in omegaconf's merge, an empty section lacks all."""
    if isinstance(default, dict) and isinstance(value, dict | None):
        return default | {key: merged(default.get(key), item) for key, item in (value or {}).items()}
    return default if value == "???" else value


def completed(stored: Values) -> Values:
    """Give the configuration of an older run the keys that have been added since."""
    return merged(defaults_for(stored), stored)


def as_yaml(config: Config) -> str:
    """Write a configuration as a file that `load_config` reads back."""
    return OmegaConf.to_yaml(literal(config.as_dict()))


def leaves(section: Values, prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of each key."""
    for name, value in section.items():
        if value and isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def _unknown_key(key: str, keys: list[str], where: str = "") -> UserError:
    close = [known for known in keys if known.endswith("." + key) or key.endswith("." + known)]
    close = close or difflib.get_close_matches(key, [*keys, *GROUPS], 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return UserError(f"unknown key '{key}'{where}.{hint}\nWith this model and task, the keys are: {', '.join(keys)}")
