"""What the user can settle where a dataset's files leave it open."""

import dataclasses

LABEL_VALUES = ("objects", "classes")
RUN_ORDERS = ("rows", "columns")
STACK_VALUES = ("channels", "images")
UNLABELLED_VALUES = ("skip", "background")


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords of `datasets.load`, which describes them."""

    class_attribute: str | None = None
    label_values: str | None = None
    masks: str | None = None
    run_order: str | None = None
    stack: str | None = None
    unlabelled: str | None = None

    def __post_init__(self) -> None:
        choices = {"label_values": LABEL_VALUES, "run_order": RUN_ORDERS, "stack": STACK_VALUES}
        for name, allowed in (choices | {"unlabelled": UNLABELLED_VALUES}).items():
            if (value := getattr(self, name)) not in (None, *allowed):
                raise ValueError(f"{name}: expected one of {allowed}, received {value!r}.")


OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options))


def argument(name: str) -> str:
    """An option as messages name it."""
    return f"{name}= (--{name.replace('_', '-')} on the command line)"
