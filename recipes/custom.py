"""Your own task: `accelerate launch recipes/custom.py`. This one tells the arms of a synthetic spiral apart."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from accel_trainer import Config, Loss, Progress, Split, Task, run

ARMS = 3


class Spiral(Task[Config]):
    name = "spiral"

    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, ARMS))

    def dataset(self, split: Split) -> TensorDataset:
        size = {"train": 3000, "val": 500, "test": 400}[split]
        arm, radius = torch.arange(size) % ARMS, 3 * torch.rand(size, generator=torch.Generator().manual_seed(size))
        angle = 1.5 * radius + 2 * torch.pi * arm / ARMS
        return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], 1), arm)

    def loss(self, model: nn.Module, batch: list[Tensor], progress: Progress) -> Loss:
        points, arm = batch
        logits = model(points)
        total = nn.functional.cross_entropy(logits, arm, reduction="sum")
        return Loss(total, count=len(arm), parts={"accuracy": (logits.argmax(1) == arm).sum()})


if __name__ == "__main__":
    run(Spiral)
