"""Time one job on torchvision's Mask R-CNN, at our size and ROI counts. Takes and prints what with_our_api.py does."""

import time

STARTED = time.perf_counter()

import json  # noqa: E402
import resource  # noqa: E402
import sys  # noqa: E402
from pathlib import Path  # noqa: E402

import numpy as np  # noqa: E402
import torch  # noqa: E402
from PIL import Image  # noqa: E402
from torchvision.models import detection  # noqa: E402
from torchvision.ops import box_iou  # noqa: E402
from torchvision.ops.misc import FrozenBatchNorm2d  # noqa: E402


def build(job):
    """Random weights, frozen batch norm, and channels-last memory, which is its quickest on a CPU."""
    torch.manual_seed(0)
    stages = 5 if job.get("layers") == "all" else 0
    norm = {"norm_layer": FrozenBatchNorm2d, "trainable_layers": stages}
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet50", weights=None, **norm)
    # Or the sums of residuals overflow.
    for name, scale in backbone.named_buffers():
        scale *= 0.25 if name.endswith("bn3.weight") else 1
    classes = 81 if job["kind"] == "detect" else 2
    counts = {"box_batch_size_per_image": 200, "box_positive_fraction": 0.33}
    model = detection.MaskRCNN(backbone, classes, min_size=job["size"], max_size=job["size"], **counts)
    return model.to(memory_format=torch.channels_last)


def square(photo, size):
    """The photo as matterport's code pads it, and its objects' boxes there."""
    picture, canvas = Image.open(photo["path"]).convert("RGB"), Image.new("RGB", (size, size))
    scale = size / max(picture.size)
    canvas.paste(picture.resize([round(side * scale) for side in picture.size]))
    boxes = np.float32([[*np.min(outline, 0), *np.max(outline, 0) + 1] for outline in photo["outlines"]]) * scale
    return torch.tensor(np.array(canvas)).permute(2, 0, 1) / 255, boxes


def detect(job, model):
    def keep_few(_, __, outputs):
        """Random weights have no sure classes. As with trained ones, only a few hundred boxes reach suppression."""
        model.roi_heads.score_thresh = float(outputs[0].softmax(1)[:, 1:].flatten().topk(200).values[-1])

    model.roi_heads.box_predictor.register_forward_hook(keep_few)
    images = [square(photo, job["size"])[0] for photo in job["photos"][: job["steps"] + 1]]
    for image, count in zip(images, job["detections"], strict=False):
        model.eval().roi_heads.detections_per_img = max(count, 1)
        with torch.no_grad():
            model([image])
        yield time.perf_counter()


def train(job, model):
    def plant_positives(_, __, outputs):
        """As many as ours has. It adds the objects' own boxes itself."""
        proposals = outputs[0][0]
        others = proposals[box_iou(proposals, boxes).max(1).values < 0.5]
        copies = boxes[torch.arange(max(positives - len(boxes), 0)) % len(boxes)]
        return [torch.cat([copies, others])], outputs[1]

    model.rpn.register_forward_hook(plant_positives)
    optimiser = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 1e-12, 0.9, weight_decay=1e-4)
    # Always the real objects, which spares it the masks of the rectangles that fill our slots.
    photos = [(*square(x, job["size"]), own["positives"]) for x, own in zip(job["real"], job["photos"], strict=True)]
    for image, corners, positives in (photos * 9)[: job["steps"] + 1]:  # noqa: B007
        boxes = torch.tensor(corners)
        masks = torch.ones(len(boxes), *image.shape[1:], dtype=torch.uint8)
        target = {"boxes": boxes, "labels": torch.ones(len(boxes), dtype=torch.int64), "masks": masks}
        optimiser.zero_grad()
        sum(model([image], [target]).values()).backward()
        optimiser.step()
        yield time.perf_counter()


if __name__ == "__main__":
    description = json.loads(Path(sys.argv[1]).read_text())
    moments = list(globals()[description["kind"]](description, build(description)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps({"seconds": np.diff(moments).tolist(), "start_up": moments[0] - STARTED, "peak": peak}))
