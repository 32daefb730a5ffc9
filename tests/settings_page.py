"""Rewrites the tables of docs/settings.md from the declarations: `python -m tests.settings_page`."""

import itertools
from pathlib import Path

from mrcnn.config import BUILT_IN_NAMES, SETTINGS
from mrcnn.setting import MAX_NESTING, PartChoice, describe_type
from mrcnn.weights import config_limits

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _settings():
    sections = []
    for heading, settings in itertools.groupby(SETTINGS.items(), lambda item: item[1].topic):
        rows = []
        for name, setting in settings:
            marks = (" \\*" if setting.added else "") + (" †" if name in BUILT_IN_NAMES else "")
            default = "all 1" if name == "LOSS_WEIGHTS" else f"`{setting.shown_default()}`"
            values = setting.expected().replace(describe_type(PartChoice), "a part")
            rows.append([f"`{name}`{marks}", default, values.replace("any value", ""), setting.help])
        sections.append(f"## {heading}\n\n{_table(['Setting', 'Default', 'Values', 'Meaning'], rows)}")
    return "\n\n".join(sections)


def _limits():
    rows = [
        [", ".join(f"`{name}`" for name, setting in SETTINGS.items() if setting.limit == limit), f"{limit:,}"]
        for limit in sorted({setting.limit for setting in SETTINGS.values() if setting.limit})
    ]
    rows += [[f"Items in `{name}`", f"{setting.longest:,}"] for name, setting in SETTINGS.items() if setting.longest]
    rows += [
        ["Items and characters in any one setting", f"{config_limits.MAX_ITEMS:,}"],
        ["Levels of nesting in any one setting", f"{MAX_NESTING}"],
        ["`roi_samples` in `CONVENTIONS`", f"{config_limits.MAX_ROI_SAMPLES}"],
        ["The side that a 64-pixel image is resized to", f"{config_limits.MAX_IMAGE_SIDE:,}"],
        [
            "Values in one tensor: a batch of images, a pyramid level, anchors, ROI crops, boxes, masks or heatmaps",
            f"{config_limits.MAX_TENSOR_VALUES:,}",
        ],
    ]
    return _table(["What", "At most"], rows)


def current_page():
    page = PAGE.read_text(encoding="utf-8")
    for name, text in [("settings", _settings()), ("limits", _limits())]:
        before, mark, rest = page.partition(f"<!-- {name}: generated -->\n")
        page = f"{before}{mark}\n{text}\n\n{rest[rest.index('<!-- end -->') :]}"
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
