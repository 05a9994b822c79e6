"""Keeping a pretrained model's batch norms as they are."""

from torch import nn


def keep_statistics(model: nn.Module) -> None:
    """They keep what they learnt from large batches, which also makes a batch's images independent of each other."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()
