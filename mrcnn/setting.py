"""The declaration of one setting, from which its checks, its `--set` option and its documentation follow."""

import dataclasses
import enum
import math
import numbers
import reprlib
import sys
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from types import NoneType, UnionType
from typing import Any

import numpy as np

# This is the deepest nesting of lists and dicts that a setting may have.
MAX_NESTING = 16
_TYPE_NAMES = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a dict",
    NoneType: "None",
    Callable: "a function",
    np.ndarray: "numbers",
}


class Scope(enum.IntEnum):
    """How closely a setting is tied to a trained model."""

    MACHINE = enum.auto()  # describes the machine, so it is never taken from a checkpoint
    FREE = enum.auto()  # can be changed without affecting the weights
    WEIGHTS = enum.auto()  # trained weights work only with the value that they were trained with
    LAYERS = enum.auto()  # is like WEIGHTS, and also decides the layers' shapes


class PartChoice:
    """The type of a setting that chooses a part: a registered name, or a dict of "name" and JSON options."""


class Computed:
    """A default that is worked out on each read, until a value is assigned to the instance."""

    def __init__(self, compute: Callable[[Any], object], on_class: object = None) -> None:
        self.compute = compute
        self.on_class = on_class

    def __get__(self, config: object, owner: type | None = None) -> object:
        return self.on_class if config is None else self.compute(config)


@dataclasses.dataclass(frozen=True)
class Setting:
    """One setting. The bounds apply to each number in a list.

    Attributes:
        topic: its heading in the documentation.
        kind: its type, which is the attribute's annotation unless that is Any.
        also: further types that scripts assign, and that work. `--set` does not take them.
        least, most, above, below: inclusive and exclusive bounds. Infinity is allowed only with most=math.inf.
        limit, longest: the largest number and the longest list that a checkpoint may hold for it.
        built_in: a change has no effect on a model that is already built. Scope.LAYERS implies this.
        added: matterport's Config does not have it.
    """

    topic: str
    default: object
    help: str
    kind: object = None
    also: object = None
    choices: tuple[object, ...] = ()
    least: float | None = None
    most: float | None = None
    above: float | None = None
    below: float | None = None
    limit: int | None = None
    longest: int | None = None
    scope: Scope = Scope.FREE
    built_in: bool = False
    added: bool = False

    def accepts(self, value: object) -> bool:
        value = plain(value)
        if self.choices:
            return isinstance(value, str | int | float | None) and value in self.choices
        typed = is_of_type(value, self.kind) or (self.also is not None and is_of_type(value, self.also))
        return typed and (self.also is object or all(map(self._in_bounds, numbers_in(value))))

    def _in_bounds(self, number: float) -> bool:
        return (
            (abs(number) <= sys.float_info.max or number == self.most)
            and (self.least is None or number >= self.least)
            and (self.most is None or number <= self.most)
            and (self.above is None or number > self.above)
            and (self.below is None or number < self.below)
        )

    def expected(self) -> str:
        """Return the allowed values in words, such as "a whole number, 1 or more"."""
        if self.choices:
            return f"one of {', '.join(map(repr, self.choices))}"
        if self.least is not None and (self.most, self.below) != (None, None):
            bounds = f", from {self.least} to {self.most if self.below is None else f'just under {self.below}'}"
        elif self.least is not None:
            bounds = f", {self.least} or more"
        else:
            bounds = "" if self.above is None else f" above {self.above}"
        return describe_type(self.kind) + bounds

    def shown_default(self) -> str:
        value = self.default.on_class if isinstance(self.default, Computed) else self.default
        return repr(value) if isinstance(value, str) else str(plain(value))


def topic(heading: str) -> Callable[..., Any]:
    """Return a function that declares settings under `heading`.

    Its result is typed Any, so that type checkers use the attribute's annotation.
    """
    return lambda default, help, **rules: Setting(heading, default, help, **rules)


def take_declarations(owner: type) -> dict[str, Setting]:
    """Return the Settings in a class body, and leave each one's default in its place as a plain attribute."""
    annotations = typing.get_type_hints(owner)
    declared = {
        name: dataclasses.replace(value, kind=value.kind or annotations[name])
        for name, value in vars(owner).items()
        if isinstance(value, Setting)
    }
    for name, setting in declared.items():
        setattr(owner, name, setting.default)
    return declared


def plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def brief(value: object) -> str:
    """Return `repr`, cut to suit a message."""
    shortener = reprlib.Repr()
    shortener.maxlevel, shortener.maxlist, shortener.maxtuple, shortener.maxdict = 2, 8, 8, 8
    shortener.maxstring = shortener.maxother = 80
    return shortener.repr(value)


def alternatives(kind: object) -> tuple[object, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (UnionType, typing.Union) else (kind,)


def _is_list(value: object) -> typing.TypeGuard[Collection[object]]:
    return isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping | Set)


def numbers_in(value: object) -> Iterator[float]:
    """Return every number in `value`, however it is nested."""
    value = plain(value)
    if isinstance(value, numbers.Real):
        yield typing.cast(float, value)
    elif isinstance(value, Mapping):
        yield from numbers_in(list(value.values()))
    elif isinstance(value, list | tuple | range):
        for item in value:
            yield from numbers_in(item)


def is_json(value: object, depth: int = MAX_NESTING) -> bool:
    """Return whether `value` survives a round trip through JSON, apart from tuples and arrays becoming lists."""
    value = plain(value)
    if isinstance(value, dict):
        return all(isinstance(key, str) for key in value) and is_json(list(value.values()), depth)
    if isinstance(value, list | tuple):
        return depth > 0 and all(is_json(item, depth - 1) for item in value)
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)


def is_of_type(value: object, kind: object, strict: bool = False) -> bool:
    """Return whether `value` is of the type `kind`. Unless `strict`, 16.0 is an int, and 0, 1 and None are bools."""
    value, origin, inner = plain(value), typing.get_origin(kind), typing.get_args(kind)
    if len(alternatives(kind)) > 1:
        return any(is_of_type(value, choice, strict) for choice in inner)
    if origin is Sequence:
        return _is_list(value) and all(is_of_type(item, inner[0], strict) for item in value)
    if origin is dict:
        return isinstance(value, Mapping) and all(
            is_of_type(key, inner[0]) and is_of_type(item, inner[1], strict) for key, item in value.items()
        )
    if kind is np.ndarray:
        value = np.asarray(value).tolist() if hasattr(value, "__array__") else value
        return is_of_type(value, float, strict) or (_is_list(value) and all(is_of_type(x, kind, strict) for x in value))
    if kind is PartChoice:
        name = value.get("name") if isinstance(value, dict) else value
        return isinstance(name, str) and bool(name) and is_json(value)
    if strict and kind in (bool, int, float):
        return type(value) in (int, float) and is_json(value) if kind is float else type(value) is kind
    if kind is bool:
        return isinstance(value, numbers.Real | None)
    if kind is int:
        return isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    return kind is Any or isinstance(value, numbers.Real if kind is float else typing.cast(type, kind))


def describe_type(kind: object) -> str:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if len(alternatives(kind)) > 1:
        # None is named first, so that the bounds can follow the words for a number.
        return " or ".join(map(describe_type, sorted(inner, key=lambda choice: choice is not NoneType)))
    if origin is Sequence:
        return f"a list, each {describe_type(inner[0])}"
    if origin is dict:
        return "a dict of numbers"
    if kind is PartChoice:
        return "a registered name, or a dict with 'name' and options that JSON can hold"
    return next((words for known, words in _TYPE_NAMES.items() if known is kind), "any value")
