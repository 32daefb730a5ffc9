"""What a load did to each layer."""

from collections.abc import Sequence
from dataclasses import dataclass, field


def abbreviate(names: Sequence[str], limit: int = 6) -> str:
    """Join names with commas; of more than `limit`, keep the first few and the last."""
    if len(names) <= limit:
        return ", ".join(names)
    return ", ".join([*names[: limit - 2], f"... {len(names) - limit + 1} more ...", names[-1]])


@dataclass
class LoadReport:
    """Layer names, by what happened to them.

    Attributes:
        loaded: Given values from the file.
        excluded: Named by `exclude`, themselves or through their group.
        skipped: In the file and not in the model.
        left_random: In the model and not loaded, the excluded among them. They keep the values that they had.
        adapted: Loaded after fitting an RGB kernel to the model's input channels. Also in `loaded`.
        source: The path or hub name.
        dropped: Not layers, but the keys of a foreign file that have no place here.
    """

    loaded: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    left_random: list[str] = field(default_factory=list)
    adapted: list[str] = field(default_factory=list)
    source: str = ""
    dropped: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        origin = f" from {self.source}" if self.source else ""
        lines = [f"Loaded {len(self.loaded)} of {len(self.loaded) + len(self.left_random)} layers{origin}"]
        for label, names in [
            ("adapted to the input channels", self.adapted),
            ("excluded", self.excluded),
            ("skipped, not in the model", self.skipped),
            ("keys dropped", self.dropped),
            ("left random", self.left_random),
        ]:
            if names:
                lines.append(f"  {label} ({len(names)}): {abbreviate(names)}")
        return "\n".join(lines)
