"""The user's own classes and functions, which a section of the configuration names by hydra's `_target_`."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from .errors import UserError


def literal(value: Any) -> Any:
    """Escape all text that omegaconf would take for an interpolation."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def imported(section: str, target: str) -> Any:
    """Import what `section._target_` names, from an installed package or the current folder."""
    if os.getcwd() not in sys.path:  # as `python -m` has it
        sys.path.append(os.getcwd())
    try:
        return get_object(target)
    except (ImportError, ValueError, TypeError) as error:
        hint = ' Install it with `pip install ".[physicsnemo]"`.' if target.startswith("physicsnemo.") else ""
        raise UserError(f"cannot import {section}._target_={target}: {error.__cause__ or error}.{hint}") from error


def arguments_of(section: str, target: str) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(imported(section, target)).parameters
    except (ValueError, TypeError) as error:
        raise UserError(f"{section}._target_={target} must be a class or a function: {error}.") from error


def bound(section: str, keys: Mapping[str, Any], offered: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    """Return `_target_` with the other keys as its arguments, and those of `offered` that it has a name for."""
    accepted = arguments_of(section, keys["_target_"])
    keys = {name: value for name, value in (offered or {}).items() if name in accepted} | dict(keys)
    try:
        return instantiate(literal(keys), _convert_="all", _partial_=True)
    except InstantiationException as error:
        raise _cannot_build(section, keys, error.__cause__ or error) from error


def built(section: str, keys: Mapping[str, Any], *args: Any, offered: Mapping[str, Any] | None = None) -> Any:
    """Call what `bound` gives."""
    function = bound(section, keys, offered)
    try:
        return function(*args)
    except UserError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise _cannot_build(section, keys, error) from error


def _cannot_build(section: str, keys: Mapping[str, Any], error: BaseException) -> UserError:
    return UserError(f"cannot build {keys['_target_']}: {error}. Change the {section}.* keys.")
