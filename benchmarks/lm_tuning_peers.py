"""The other side of each comparison in lm_tuning.py, and our side of the one that trains nothing.

python lm_tuning_peers.py SIDE JOB.json     prints the seconds that count, and any last loss, as JSON
"""

import copy
import json
import sys
import time
from pathlib import Path
from typing import Any

import lm_peers
import torch
import torch.nn.functional as F
import transformers
from lm_peers import BF16, CUDA, Job
from torch import Tensor, nn

Result = dict[str, float]


def load_model(job: Job) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    return model.train().to("cuda" if CUDA else "cpu")


def trainer(job: Job) -> Result:
    """transformers.Trainer, with each batch padded to its longest. The first update is not timed."""
    model = load_model(job)
    if rank := job["lora_rank"]:
        import peft

        settings = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = peft.get_peft_model(model, settings)
    lm_peers.trainer(model, job)
    return {"seconds": lm_peers.marks[-1] - lm_peers.marks[0], "loss": float(lm_peers.losses[-1])}


def answer_log_probs(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """(pairs, 2), from all the logits of a padded batch in which chosen and rejected answers take turns."""
    with torch.autocast(model.device.type, torch.bfloat16, enabled=BF16):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
    next_tokens = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)  # Shifting the logits would copy them.
    losses = F.cross_entropy(logits.flatten(0, 1).float(), next_tokens.flatten(), reduction="none")
    return -losses.view(next_tokens.shape).sum(1).view(-1, 2)


def plain_dpo(job: Job) -> Result:
    """An epoch, with a frozen copy of the model as the reference."""
    model = load_model(job)
    reference = copy.deepcopy(model).eval().requires_grad_(False)
    optimizer = lm_peers.adamw(model, job)
    lm_peers.mark()
    for on_the_cpu in torch.utils.data.DataLoader(job["train"], 2 * job["batch_size"], collate_fn=lm_peers.collate):
        batch = {key: value.to(model.device, non_blocking=True) for key, value in on_the_cpu.items()}
        with torch.no_grad():
            before = answer_log_probs(reference, batch)
        rewards = job["beta"] * (answer_log_probs(model, batch) - before)
        loss = -F.logsigmoid(rewards[:, 0] - rewards[:, 1]).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    lm_peers.mark()
    return {"seconds": lm_peers.marks[-1] - lm_peers.marks[0], "loss": loss.item()}


def trl_preparation(job: Job) -> Result:
    """From the file to the tokens and masks that SFTTrainer would train on."""
    import datasets
    from trl import SFTConfig, SFTTrainer

    model = load_model(job)
    settings = SFTConfig(job["folder"], assistant_only_loss=True, bf16=False, use_cpu=not CUDA, report_to=[])
    began = time.perf_counter()
    chats = datasets.load_dataset("json", data_files=job["data"], split="train")
    prepared = SFTTrainer(model, settings, train_dataset=chats).train_dataset
    return {"seconds": time.perf_counter() - began, "examples": len(prepared)}


def our_preparation(job: Job) -> Result:
    from accel_trainer import parse
    from accel_trainer.tasks.lm.config import LanguageModelConfig
    from accel_trainer.tasks.lm.task import LanguageModelTask

    load_model(job)  # So that neither side is timed on importing transformers' modules.
    flags = ["--model.name", job["model"], "--data.path", job["data"], "--data.val-fraction", "0"]
    task = LanguageModelTask(parse(LanguageModelConfig, flags))
    began = time.perf_counter()
    prepared: Any = task.dataset("train")
    return {"seconds": time.perf_counter() - began, "examples": len(prepared)}


SIDES = {side.__name__: side for side in (trainer, plain_dpo, trl_preparation, our_preparation)}

if __name__ == "__main__":
    print(json.dumps(SIDES[sys.argv[1]](json.loads(Path(sys.argv[2]).read_text()))))
