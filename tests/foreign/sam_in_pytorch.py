"""transformers' side of the comparison of SAM 2.1, called as in_pytorch.py is. It does not import mrcnn."""

import pickle
import sys
from pathlib import Path

import torch
from transformers import Sam2Model


@torch.no_grad()
def masks(name, image, boxes):
    """Return the logits [N, 256, 256, 4] and estimated IoUs [N, 4] for a 1024 x 1024 image and boxes (y1, x1, ...)."""
    model = Sam2Model.from_pretrained(name).eval()
    # Otherwise an unstable first mask is replaced by one of the other three.
    model.mask_decoder.dynamic_multimask_via_stability = False
    pixels = (torch.tensor(image) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    embeddings = model.get_image_embeddings(pixels.permute(2, 0, 1)[None])
    prompts = torch.tensor(boxes)[None, :, [1, 0, 3, 2]]
    found = [model(image_embeddings=embeddings, input_boxes=prompts, multimask_output=x) for x in (False, True)]
    logits = torch.cat([x.pred_masks[0] for x in found], 1).permute(0, 2, 3, 1)
    return logits.numpy(), torch.cat([x.iou_scores[0] for x in found], 1).numpy()


if __name__ == "__main__":
    job, folder = globals()[sys.argv[1]], Path(sys.argv[2])
    (folder / "outputs.pkl").write_bytes(pickle.dumps(job(*pickle.loads((folder / "inputs.pkl").read_bytes()))))
