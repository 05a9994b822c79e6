"""How long a save holds up training, with 100M parameters and AdamW, against Accelerator.save_state."""

import contextlib
import io
import itertools
import shutil
import statistics
import sys
import tempfile
import time

import psutil
import torch
from accelerate import Accelerator
from common import spread, timed
from torch import Tensor, nn

from accel_trainer import CheckpointConfig, Config, Loss, Progress, Split, Task, WandbConfig, train

WIDTH, LAYERS, SAVES = 2048, 24, 4
STATE_MIB = 3 * 4 * LAYERS * WIDTH**2 / 2**20
# Updates between saves: enough for the background write to end, as it does at any usable interval.
EVERY = 1500 if torch.cuda.is_available() else 24


def large_model() -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


class Large(Task[Config]):
    """Synthetic. Times every update, and lets Accelerate save the same state just before each of our saves."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.marks: list[tuple[float, float]] = []
        self.memory: list[float] = []
        self.theirs: list[float] = []

    def build_model(self) -> nn.Module:
        return large_model()

    def dataset(self, split: Split) -> Tensor | None:
        return torch.randn(64, WIDTH) if split == "train" else None

    def loss(self, model: nn.Module, batch: Tensor, progress: Progress) -> Loss:
        entered = time.perf_counter()
        self.memory.append(psutil.Process().memory_info().rss / 2**20)
        if progress.step % EVERY == EVERY - 2:
            self.theirs.append(float(timed(__file__, "--peer")[0]))  # In a process of its own, with its own memory.
        self.marks.append((entered, time.perf_counter()))
        return Loss((model(batch) - batch).square().mean(1).sum(), len(batch))


def time_save_state() -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = large_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    accelerator = Accelerator()
    model, optimizer = accelerator.prepare(model, optimizer)
    model(torch.randn(1, WIDTH, device=device)).sum().backward()
    optimizer.step()
    folder = tempfile.mkdtemp()
    began = time.perf_counter()
    accelerator.save_state(folder)
    seconds = time.perf_counter() - began
    shutil.rmtree(folder)
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        config = Config(out=out, duration=(SAVES + 1) * EVERY, batch_size=8, precision="fp32", compile="off")
        config.checkpoint, config.wandb = CheckpointConfig(every=EVERY), WandbConfig("disabled")
        train(task := Large(config))

    seconds = [following - left for (_, left), (following, _) in itertools.pairwise(task.marks)]
    usual = statistics.median(seconds[2 : EVERY - 2])
    saves = range(EVERY - 1, SAVES * EVERY, EVERY)
    stalls = [seconds[index] - usual for index in saves]
    slowed = [sum(seconds[index + 1 : index + EVERY - 1]) - (EVERY - 2) * usual for index in saves]
    print(f"state {STATE_MIB:.0f} MiB, update {usual:.3f} s")
    print(f"save_state {spread(task.theirs)} s")
    print(f"stall {spread(stalls, 3)} s, by save: {', '.join(f'{stall:.3f}' for stall in stalls)}")
    print(f"stall / save_state {spread([ours / theirs for ours, theirs in zip(stalls, task.theirs, strict=False)])}")
    print(f"later updates slowed, in all, by {spread(slowed)} s")
    # Before the first of these saves the process already holds the copy of the weights from update 0.
    extra = max(task.memory[EVERY:]) - statistics.median(task.memory[2 : EVERY - 2]) + STATE_MIB / 3
    print(f"extra memory {extra:.0f} MiB, {extra / STATE_MIB:.2f} copies of the state")


if __name__ == "__main__":
    print(time_save_state()) if "--peer" in sys.argv else main()
