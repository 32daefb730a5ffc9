"""The tested combinations. The lock files, the workflow and docs/compatibility.md are checked against these."""

from typing import NamedTuple


class Row(NamedTuple):
    python: str
    tensorflow: str
    keras: str
    numpy: str
    cuda: str
    cudnn: str

    @property
    def name(self) -> str:
        return "tf" + self.tensorflow.rpartition(".")[0]

    @property
    def pins(self) -> list[str]:
        return [f"tensorflow=={self.tensorflow}", f"keras=={self.keras}", f"numpy=={self.numpy}"]


ROWS = (
    Row("3.10", "2.10.1", "2.10.0", "1.26.4", cuda="11.2", cudnn="8.1"),
    Row("3.11", "2.15.1", "2.15.0", "1.26.4", cuda="12.2", cudnn="8.9"),
    Row("3.12", "2.16.2", "3.16.0", "1.26.4", cuda="12.3", cudnn="8.9"),
    Row("3.12", "2.19.1", "3.16.0", "2.1.3", cuda="12.5", cudnn="9.3"),
    Row("3.13", "2.22.0", "3.16.0", "2.5.5", cuda="12.5", cudnn="9.10"),
)

# What the whole test suite runs on, outside a container.
DEVELOPMENT = ROWS[-1]._replace(python="3.11", numpy="2.4.6")
