"""transformers.Trainer and a bare loop, on the batches that lm_speed.py hands them.

python lm_peers.py PEER JOB.json     prints each update's seconds, the last loss and the validation loss, as JSON
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from accel_trainer.runtime import processor

Job = dict[str, Any]

CUDA = torch.cuda.is_available()
#: Whether that is the peers' quicker precision.
BF16 = CUDA or processor.has_bf16()
marks: list[float] = []
losses: list[Tensor | float] = []


def mark() -> None:
    if CUDA:
        torch.cuda.synchronize()
    marks.append(time.perf_counter())


def collate(rows: list[dict[str, list[int]]]) -> dict[str, Tensor]:
    """Padded to the longest, as transformers' collators do by default."""

    def padded(key: str, filler: int) -> Tensor:
        return nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], True, filler)

    lengths = torch.tensor([len(row["input_ids"]) for row in rows])
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    return {"input_ids": padded("input_ids", 0), "labels": padded("labels", -100), "attention_mask": mask}


def loader(job: Job) -> Any:
    return torch.utils.data.DataLoader(job["train"], job["batch_size"], collate_fn=collate)


def adamw(model: nn.Module, job: Job) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), job["lr"], weight_decay=0, fused=True)


def trainer(model: Any, job: Job) -> None:
    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **others: Any) -> None:
            mark()

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *arguments: Any) -> Any:
            return torch.utils.data.SequentialSampler(job["train"])

    schedule = {"learning_rate": job["lr"], "lr_scheduler_type": "constant"} if job["lr"] else {}
    settings = transformers.TrainingArguments(
        job["folder"],
        per_device_train_batch_size=job["batch_size"],
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        bf16=BF16,
        use_cpu=not CUDA,
        **schedule,
    )
    loop = InOrder(model, settings, collate, job["train"], callbacks=[Clock()])
    loop.train()
    losses.extend(row["loss"] for row in loop.state.log_history if "loss" in row)


def bare(model: Any, job: Job, compiled: bool = False) -> None:
    optimizer, forward = adamw(model, job), torch.compile(model) if compiled else model
    for batch in loader(job):
        inputs, labels = (batch[key].to(model.device, non_blocking=True) for key in ("input_ids", "labels"))
        with torch.autocast(model.device.type, torch.bfloat16, enabled=BF16):
            loss = forward(inputs, labels=labels, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        mark()


@torch.no_grad()
def validate(model: Any, rows: list[dict[str, list[int]]]) -> float | None:
    total = count = 0.0
    for row in rows:
        batch = {key: value.to(model.device) for key, value in collate([row]).items()}
        targets = int((batch["labels"][:, 1:] != -100).sum())
        total, count = total + float(model.eval()(**batch).loss) * targets, count + targets
    return total / count if count else None


def main() -> None:
    job = json.loads(Path(sys.argv[2]).read_text())
    options = {"dtype": torch.float32, "use_kernels": False}  # Those would come from the hub.
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], **options).train()
    peers = {"Trainer": trainer, "bare": bare, "compiled": lambda *a: bare(*a, compiled=True)}
    peers[sys.argv[1]](model.to("cuda" if CUDA else "cpu"), job)
    seconds = torch.tensor(marks, dtype=torch.float64).diff().tolist()
    found = {"seconds": seconds, "loss": float(losses[-1]), "gpu_mib": torch.cuda.max_memory_allocated() / 2**20}
    print(json.dumps(found | {"val": validate(model, job["val"])}))


if __name__ == "__main__":
    main()
