"""`--set NAME=VALUE`: any Config setting, from the command line."""

import argparse
import ast
import difflib
import math
import types
import typing
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mrcnn.config import Config

_WORDS = {"true": True, "false": False, "none": None}
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text", type(None): "None"}


def add_settings_option(parser: argparse.ArgumentParser) -> None:
    """Add `--set`, which collects its texts in `arguments.settings`."""
    parser.add_argument(
        "--set",
        dest="settings",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="change a Config setting, as in BACKBONE=resnet50 or RPN_ANCHOR_SCALES=16,32,64; repeat it for more",
    )


def parse_settings(texts: Iterable[str], config: Config) -> dict[str, Any]:
    """Turn "NAME=VALUE" texts into values of the kinds that `config` holds. Of two for one name, the later wins.

    A value is a Python literal, which is never run. Text needs no quotes, and a list no brackets.

    Raises:
        ValueError: a text is malformed, names no setting of `config`, or holds a value of the wrong kind.
    """
    known, parsed = config.to_dict(), {}
    for text in texts:
        name, equals, written = (part.strip() for part in text.partition("="))
        if not (name and equals and written):
            raise ValueError(f"--set {text}: expected NAME=VALUE, such as --set STEPS_PER_EPOCH=10.")
        if name not in known:
            nearest = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)[0]
            raise ValueError(f"--set {text}: {name} is not a setting. Did you mean {nearest}?")
        kind = _kind_of(name, known[name])
        value = _read(written, kind)
        if not _fits(value, kind):
            raise ValueError(f"--set {text}: expected {_describe(kind)}, received {written!r}.")
        parsed[name] = np.array(value) if isinstance(known[name], np.ndarray) else value
    return parsed


def apply_settings(config: Config, texts: Iterable[str]) -> None:
    """Assign `parse_settings`' values to `config`: all of them or, on an error, none."""
    for name, value in parse_settings(texts, config).items():
        setattr(config, name, value)


def _kind_of(name: str, current: Any) -> Any:
    """Config's annotation, or the type of its default: a subclass that sets a fraction to 0 does not make it whole."""
    annotation = typing.get_type_hints(Config).get(name, Any)
    if annotation is not Any:
        return annotation
    default = getattr(Config, name, None)
    example = current if default is None else default
    if isinstance(example, np.ndarray):
        return Sequence[float]
    if type(example) is int and not hasattr(Config, name):  # nothing says that a subclass's own number is whole
        return float
    return type(example) if isinstance(example, bool | int | float | str) else Any


def _choices(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if isinstance(kind, types.UnionType) else (kind,)


def _read(written: str, kind: Any) -> Any:
    try:
        value = _WORDS[written.lower()] if written.lower() in _WORDS else ast.literal_eval(written)
    except (ValueError, SyntaxError, TypeError):
        return written
    if typing.get_origin(kind) is Sequence and not isinstance(value, list | tuple):
        return (value,)
    # NAME=2024 is a name.
    return written if str in _choices(kind) and not _fits(value, kind) else value


def _fits(value: Any, kind: Any) -> bool:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return any(_fits(value, choice) for choice in inner)
    if origin is Sequence:
        return isinstance(value, list | tuple) and all(_fits(item, inner[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(item, inner[1]) for item in value.values())
    if kind is float:
        return type(value) is int or (type(value) is float and math.isfinite(value))
    return kind not in _KINDS or type(value) is kind


def _describe(kind: Any) -> str:
    if typing.get_origin(kind) is Sequence:
        return f"a list such as 16,32 with {_describe(typing.get_args(kind)[0])} in each place"
    if typing.get_origin(kind) is dict:
        return """a dict of numbers, such as "{'rpn_bbox_loss': 0.5}\""""
    return " or ".join(_KINDS[choice] for choice in _choices(kind))
