"""Rewrites docs/api.md from the signatures and docstrings: `python -m docs.tools.api_page`.

The page is plain Markdown, so that it reads on GitHub as it does on the site. griffe reads the source without
importing it, so TensorFlow is not needed.
"""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "api.md"

_INTRODUCTION = """\
# Python API

<!-- Generated from the docstrings by `python -m docs.tools.api_page`. Edit those, and not this page. -->

In Python, `help(mrcnn.train)` shows the same text with each argument's type."""
_FUNCTIONS = ("train", "load", "detect", "evaluate", "compare", "check", "outline", "quantise")
_RESULTS = ("Run", "Model", "Detections", "Detected", "Evaluation", "Comparison", "Report")
# Users get these objects from the functions and do not construct them, so their constructors are left out.
_RETURNED = (*_RESULTS, "Mistake", "Written")
# The brief lists show only these members. The other public ones serve the package itself, and may change.
_PART_MEMBERS = "losses predict loss class_loss logits head levels crop crop_image points_in to_image where of over"
_MATTERPORT_MEMBERS = """from_checkpoint network build find_last load_weights get_imagenet_weights set_log_dir compile
    set_trainable train mold_inputs unmold_detections detect detect_molded export get_anchors ancestor
    find_trainable_layer get_trainable_layers run_graph to_dict display"""
# These members of Model and Detections serve the package itself, and may change.
_INTERNAL_MEMBERS = ("around", "rules", "find", "warn_if_capped", "rebuilt", "patches")
_KINDS = griffe.ParameterKind


def _resolved(item: griffe.Object | griffe.Alias) -> griffe.Object:
    return item.final_target if isinstance(item, griffe.Alias) else item


def _escaped(text: str) -> str:
    """Escape the characters that Markdown would take for HTML or emphasis, except inside backticks."""
    pieces = re.split(r"(`[^`]*`)", " ".join(text.split()))
    return "".join(
        x if x.startswith("`") else re.sub(r"\*|\b_|_\b", r"\\\g<0>", x).replace("<", "&lt;") for x in pieces
    )


def _signature(name: str, item: griffe.Object) -> str:
    """Return how `item` is called, without the arguments' types. An attribute or a module is only named."""
    if not isinstance(item, griffe.Function | griffe.Class) or item.name in _RETURNED:
        return name
    shown: list[str] = []
    for parameter in item.parameters:
        if parameter.kind is _KINDS.keyword_only and not any(x.startswith("*") for x in shown):
            shown.append("*")
        if stars := {_KINDS.var_positional: "*", _KINDS.var_keyword: "**"}.get(parameter.kind):
            shown.append(stars + parameter.name)
        elif parameter.name not in ("self", "cls"):
            shown.append(parameter.name if parameter.default is None else f"{parameter.name}={parameter.default}")
    return f"{name}({', '.join(shown)})"


def _prose(text: str) -> Iterator[str]:
    """Yield the paragraphs of `text` as Markdown. An indented paragraph is an example, and stays as it is."""
    for paragraph in text.split("\n\n"):
        if paragraph.startswith("    "):
            yield f"```text\n{textwrap.dedent(paragraph)}\n```"
        else:
            yield "\n".join(_escaped(x) for x in re.split(r"\n(?=- )", paragraph))


def _entry(line: str) -> str:
    """Format one "name: description" of a docstring's section. Several names may share a description."""
    names, colon, description = line.partition(":")
    if colon and re.fullmatch(r"[\w*.]+(, [\w*.]+)*", names):
        return "- " + ", ".join(f"`{name}`" for name in names.split(", ")) + f": {_escaped(description)}"
    return f"- {_escaped(line)}"


def _description(item: griffe.Object) -> Iterator[str]:
    """Yield the whole docstring as Markdown blocks. Each section in Google's style, such as "Args:", becomes a list."""
    text = item.docstring.value if item.docstring else ""
    pieces = re.split(r"(?m)^([A-Z][\w `]{0,30}):\n((?:    .*(?:\n|$))+)", text)
    for index in range(0, len(pieces), 3):
        if pieces[index].strip():
            yield from _prose(pieces[index].strip("\n"))
        if index + 1 == len(pieces) or (pieces[index + 1] == "Args" and item.name in _RETURNED):
            continue
        title, body = pieces[index + 1], textwrap.dedent(pieces[index + 2]).strip()
        if title in ("Returns", "Yields"):
            yield f"{title}: {_escaped(body)}"
        else:
            yield "Arguments:" if title == "Args" else f"{title}:"
            yield "\n".join(_entry(line) for line in re.split(r"\n(?=\S)", body))


def _first_sentence(item: griffe.Object) -> str:
    text = item.docstring.value.split("\n\n")[0] if item.docstring else ""
    return _escaped(re.split(r"(?<=[^.]\.)\s+(?=[A-Z`\"])", text)[0])


def _members(item: griffe.Object) -> Iterator[tuple[str, griffe.Object]]:
    """Yield a class's public methods and properties that have a docstring."""
    for name, member in item.members.items() if isinstance(item, griffe.Class) else ():
        internal = name.startswith("_") or (item.name in ("Model", "Detections") and name in _INTERNAL_MEMBERS)
        if (name == "__call__" or not internal) and not member.is_alias and member.docstring:
            yield name, _resolved(member)


def _in_full(path: str, item: griffe.Object) -> Iterator[str]:
    # The explicit anchor is the same on GitHub and on the site, which make different ones from a heading with dots.
    yield f'<a id="{path}"></a>'
    yield f"### {path}"
    if (signature := _signature(path, item)) != path:
        yield f"`{signature}`"
    yield from _description(item)
    attributes = [(name, x) for name, x in _members(item) if x.is_attribute]
    if attributes:
        yield "Properties:"
        yield "\n".join(f"- `{name}`: {_escaped(x.docstring.value)}" for name, x in attributes if x.docstring)
    for name, method in _members(item):
        if not method.is_attribute:
            called = item.name.lower() if name == "__call__" else f"{item.name}.{name}"
            yield f"**`{_signature(called, method)}`**"
            yield from _description(method)


def _in_brief(name: str, item: griffe.Object, shown_members: str) -> str:
    def line(name: str, item: griffe.Object) -> str:
        return f"- `{_signature(name, item)}`: {_first_sentence(item)}".removesuffix(": ")

    return "\n".join(
        [line(name, item), *(f"    {line(*member)}" for member in _members(item) if member[0] in shown_members.split())]
    )


def _blocks(package: griffe.Module) -> Iterator[str]:
    def exported(module: str) -> list[tuple[str, griffe.Object]]:
        return [(str(name), _resolved(package[f"{module}.{name}"])) for name in package[module].exports]

    yield _INTRODUCTION
    for title, names in [("Train, load, detect, evaluate, check", _FUNCTIONS), ("What they return", _RESULTS)]:
        yield f"## {title}"
        for name in names:
            yield from _in_full(f"mrcnn.{name}", _resolved(package[name]))
            if name == "Evaluation":
                yield from _in_full("Mistake", _resolved(package["evaluation.analysis.Mistake"]))
    for module in ("datasets", "serving"):
        yield f"## {module.title()}"
        # Sorting by kind puts the functions, which most users need, before the classes.
        for name, item in sorted(exported(module), key=lambda pair: pair[1].is_class):
            yield from _in_full(f"mrcnn.{module}.{name}", item)
    yield "## Parts of the network"
    yield "Import these from `mrcnn.extend`. [Extending the network](extending.md) shows them in use."
    yield "\n".join(_in_brief(name, item, _PART_MEMBERS) for name, item in exported("extend") if name != "Config")
    yield "## matterport's classes"
    yield "[Settings](settings.md) lists every attribute of `Config`."
    yield "\n".join(
        _in_brief(f"mrcnn.{x}", _resolved(package[x]), _MATTERPORT_MEMBERS) for x in ("model.MaskRCNN", "config.Config")
    )


def current_page() -> str:
    """Return what docs/api.md has to hold for today's source."""
    package = griffe.load("mrcnn", search_paths=[ROOT], allow_inspection=False)
    assert isinstance(package, griffe.Module)
    return "\n\n".join(_blocks(package)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
