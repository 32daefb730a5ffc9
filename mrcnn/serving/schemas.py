"""What a request may ask and what it gets. The OpenAPI document is generated from these classes."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from mrcnn.serving.limits import Limits


class Mask(BaseModel):
    """COCO's compressed run lengths over the whole image, as `pycocotools.mask.decode` takes them."""

    size: tuple[int, int] = Field(description="Height and width.")
    counts: str


class Object(BaseModel):
    """One detection. Lengths are in pixels of the upright image."""

    model_config = ConfigDict(populate_by_name=True)

    class_name: str = Field(alias="class")
    class_id: int
    score: float
    score_text: str = Field(default="", description="With the preview: the score to three decimals, for display.")
    box: tuple[int, int, int, int] = Field(description="x1, y1, x2, y2. The far corner lies just outside the box.")
    mask: Mask | None = Field(description="Null for a model without a mask head.")
    keypoints: list[tuple[float, float, float]] = Field(
        default=[], description="x, y, and 1 or 0 if the point is absent."
    )
    keypoint_scores: list[float] = Field(default=[], description="How sure each place is, if the point is there.")
    keypoint_visibility: list[float] = Field(default=[], description="The probability that each point is there.")
    outputs: dict[str, JsonValue] = Field(default={}, description="Those of custom heads, by name.")


class Answer(BaseModel):
    """The objects in one image, the most confident first."""

    objects: list[Object]
    width: int = Field(description="After the image is turned upright by its EXIF tag.")
    height: int
    capped: bool = Field(description="A limit that you set was reached, so objects may be missing.")
    warning: str = Field(default="", description="If the image's values or its size do not suit the model.")
    preview: str = Field(default="", description="If asked for: the upright image, shrunk, as a JPEG's data URL.")


class Health(BaseModel):
    """The server is up and its model is warm."""

    status: Literal["ok"]
    queue: int = Field(description="The requests that are uploading, waiting or running.")
    classes: list[str] = Field(description="In the order of their ids, from 1.")
    min_score: float = Field(description="The lowest score that the model keeps.")
    limits: Limits


class Refusal(BaseModel):
    """The body of every answer whose status is not 200."""

    detail: str = Field(description="The cause, and what to do about it.")
