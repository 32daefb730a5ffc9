"""Sorting a detector's errors into five kinds, and the AP that each costs, after TIDE (Bolya et al., ECCV 2020)."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mrcnn.evaluation.ground_truth import Record
from mrcnn.evaluation.overlaps import MATCHING_IOU
from mrcnn.evaluation.scenes import Outcome, Scene, count_labels, mean_ap

MISSED, BACKGROUND, WRONG_CLASS, POOR_OUTLINE, DUPLICATE = KINDS = (
    "missed",
    "background",
    "wrong class",
    "poor outline",
    "duplicate",
)
RIGHT, IGNORED = "right", "ignored"
BACKGROUND_IOU = 0.1


@dataclass(slots=True)
class Verdict:
    """What a detection is, or that a label was missed.

    Attributes:
        kind: one of KINDS, RIGHT, or IGNORED for a detection on a crowd or a difficult object.
        detection: for MISSED, the best one on that label, whose score is too low, or None.
        place: the label's in the scene. None for BACKGROUND.
        iou: with that label.
        label_error, suspicion: why the label is in doubt, and how much, from 0 to 1.
    """

    scene: Scene
    kind: str
    detection: Record | None
    place: int | None = None
    iou: float | None = None
    label_error: str | None = None
    suspicion: float | None = None

    @property
    def label(self) -> Record | None:
        return None if self.place is None else self.scene.labels[self.place]

    @property
    def score(self) -> float | None:
        return None if self.detection is None else self.detection["score"]

    @property
    def subject(self) -> Record:
        """The label if it was missed, and otherwise the detection."""
        return (self.label if self.kind == MISSED else self.detection) or {}

    def is_error(self, min_score: float) -> bool:
        return self.kind == MISSED or (self.kind in KINDS and self.subject["score"] >= min_score)


def judge(scene: Scene, min_score: float) -> list[Verdict]:
    """A verdict for each detection, best first, then for each label that none from `min_score` accounts for."""
    verdicts = []
    for detection, touching, place in zip(scene.found, scene.touching, scene.matches(), strict=True):
        if place is None:
            kind, place = _fault(scene, detection, touching)
        else:
            kind = IGNORED if scene.labels[place]["iscrowd"] else RIGHT
        verdicts.append(Verdict(scene, kind, detection, place, None if place is None else touching[place]))
    best = {each.place: each for each in reversed(verdicts)}
    for place, label in enumerate(scene.labels):
        claim = best.get(place, Verdict(scene, MISSED, None))
        if not label["iscrowd"] and (claim.score is None or claim.score < min_score):
            verdicts.append(Verdict(scene, MISSED, claim.detection, place, claim.iou))
    return verdicts


def _fault(scene: Scene, detection: Record, touching: dict[int, float]) -> tuple[str, int | None]:
    """The kind of an unmatched detection, and its label. The order of the tests is TIDE's."""

    def nearest(same_class: bool) -> tuple[float, int | None]:
        choices = (
            (iou, place)
            for place, iou in touching.items()
            if not scene.labels[place]["iscrowd"]
            and (scene.labels[place]["category_id"] == detection["category_id"]) == same_class
        )
        return max(choices, key=lambda choice: choice[0], default=(0, None))

    (own_iou, own), (other_iou, other) = nearest(True), nearest(False)
    if BACKGROUND_IOU <= own_iou < MATCHING_IOU:
        return POOR_OUTLINE, own
    if other_iou >= MATCHING_IOU:
        return WRONG_CLASS, other
    return (DUPLICATE, own) if own_iou >= MATCHING_IOU else (BACKGROUND, None)


def error_costs(scenes: Sequence[Scene], verdicts: Sequence[Verdict]) -> dict[str, float]:
    """For each of KINDS, the AP50 that is gained if that kind alone is put right. Empty without labels."""
    if not (labels := count_labels(scenes)):
        return {}
    base = mean_ap(_outcomes(verdicts, None), labels)
    unseen = Counter(x.subject["category_id"] for x in verdicts if x.kind == MISSED and x.detection is None)
    fewer = {class_id: count - unseen[class_id] for class_id, count in labels.items()}
    return {
        kind: max(mean_ap(_outcomes(verdicts, kind), fewer if kind == MISSED else labels) - base, 0.0) for kind in KINDS
    }


def _outcomes(verdicts: Sequence[Verdict], mended: str | None) -> Iterator[Outcome]:
    """Detections of the `mended` kind vanish, except that the best one on a label that nothing matched is right."""
    served = {id(each.label) for each in verdicts if each.kind == RIGHT}
    for each in verdicts:
        if each.kind in (MISSED, IGNORED):
            continue
        label, score = each.label, each.subject["score"]
        if each.kind != mended:
            yield each.subject["category_id"], score, each.kind == RIGHT
        elif label and id(label) not in served:
            yield label["category_id"], score, True
        served.add(id(label))
