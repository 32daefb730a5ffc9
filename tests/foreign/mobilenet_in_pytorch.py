"""timm's side of the comparison of MobileNetV3, called as in_pytorch.py is. It does not import mrcnn."""

import pickle
import sys
from pathlib import Path

import timm
import torch


@torch.no_grad()
def features(folder, images):
    model = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True).eval()
    torch.save(model.state_dict(), folder / "mobilenet.pth")
    mean, std = (torch.tensor(model.pretrained_cfg[name]) for name in ("mean", "std"))
    found = []
    for image in images:
        x = model.bn1(model.conv_stem(((torch.tensor(image) / 255 - mean) / std).permute(2, 0, 1)[None]))
        groups = [x := group(x) for group in model.blocks]
        found.append([groups[index][0].permute(1, 2, 0).numpy() for index in (1, 2, 4, 5)])
    return found


if __name__ == "__main__":
    job, folder = globals()[sys.argv[1]], Path(sys.argv[2])
    (folder / "outputs.pkl").write_bytes(pickle.dumps(job(folder, pickle.loads((folder / "inputs.pkl").read_bytes()))))
