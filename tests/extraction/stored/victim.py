import torch.nn.functional as F


def serve(images):
    maps = F.adaptive_avg_pool2d(images[:, 0], 3)
    return maps.flatten(1).argmax(1), maps
