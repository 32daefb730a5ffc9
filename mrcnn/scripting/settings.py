"""`--set NAME=VALUE`: any Config setting, from the command line."""

import argparse
import ast
import difflib
import re
import typing
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mrcnn.config import SETTINGS, Config
from mrcnn.setting import PartChoice, alternatives, describe_type, is_of_type

_WORDS = {"true": True, "false": False, "none": None}


class _CollectOrList(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, text: object, _: object = None
    ) -> None:
        if text == "help":
            print(list_settings())
            parser.exit()
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), text])


def list_settings() -> str:
    """List each setting with Config's default, its allowed values and its meaning, by topic."""
    lines, heading = [], None
    for name, setting in SETTINGS.items():
        if setting.topic != heading:
            lines += ["", heading := setting.topic]
        meaning = re.sub(r"\[(.*?)\]\((.*?)\)", r"\1 (docs/\2)", setting.help).replace("`", "")
        lines += [f"  {name}={setting.shown_default()}  ({setting.expected()})", f"      {meaning}"]
    return "\n".join(["The defaults are Config's. A command's recipe or a checkpoint may have others.", *lines])


def add_settings_option(parser: argparse.ArgumentParser) -> None:
    """Add `--set`, which collects its texts in `arguments.settings`."""
    parser.add_argument(
        "--set",
        dest="settings",
        action=_CollectOrList,
        default=[],
        metavar="NAME=VALUE",
        help="change a Config setting, as in BACKBONE=resnet50 or RPN_ANCHOR_SCALES=16,32,64; repeat it for more. "
        "`--set help` lists them",
    )


def parse_settings(texts: Iterable[str], config: Config) -> dict[str, Any]:
    """Turn "NAME=VALUE" texts into values of the kinds that `config` holds. A repeated name's last value wins.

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
        if not is_of_type(value, kind, strict=True):
            raise ValueError(f"--set {text}: expected {_describe(kind)}, received {written!r}.")
        parsed[name] = np.array(value) if isinstance(known[name], np.ndarray) else value
    return parsed


def apply_settings(config: Config, texts: Iterable[str]) -> None:
    """Assign `parse_settings`' values to `config`: all of them or, on an error, none."""
    for name, value in parse_settings(texts, config).items():
        setattr(config, name, value)


def _kind_of(name: str, current: object) -> object:
    """Return a setting's declared type or, if it is derived or is a subclass's own, the type of its value."""
    kind = SETTINGS[name].kind if name in SETTINGS else type(current)
    if kind is np.ndarray:
        return Sequence[float]
    if kind is int and not hasattr(Config, name):  # A subclass's own number need not be whole.
        return float
    return kind if name in SETTINGS or kind in (bool, int, float, str) else Any


def _item_kind(kind: object) -> object:
    """Return the type of a list's items, or None if `kind` allows no list."""
    return next((typing.get_args(x)[0] for x in alternatives(kind) if typing.get_origin(x) is Sequence), None)


def _read(written: str, kind: object) -> object:
    try:
        value = _WORDS[written.lower()] if written.lower() in _WORDS else ast.literal_eval(written)
    except (ValueError, SyntaxError, TypeError):
        if PartChoice in (kind, _item_kind(kind)) and written[0] in "[({":  # This is a mistyped dict, not a name.
            return None
        return tuple(word.strip() for word in written.split(",")) if _item_kind(kind) in (str, PartChoice) else written
    if is_of_type(value, kind, strict=True):
        return value
    if _item_kind(kind) and not isinstance(value, list | tuple):
        return (value,)
    # Where text is allowed, a value such as that of NAME=2024 stays text.
    return written if str in alternatives(kind) else value


def _describe(kind: object) -> str:
    if _item_kind(kind) in (int, float):
        return f"a list such as 16,32 with {describe_type(_item_kind(kind))} in each place"
    if typing.get_origin(kind) is dict:
        return """a dict of numbers, such as "{'rpn_bbox_loss': 0.5}\""""
    return describe_type(kind)
