"""Reading the weight files of PyTorch, torchvision, timm and Detectron, without those libraries."""
