"""What GRPO and distillation teach a Llama of 109k parameters about synthetic two-digit sums, here and in TRL.

python benchmarks/lm_sums.py [--seeds 2] [--no-trl]

The model is first taught until a quarter of its samples are right, and a teacher until nine in ten are. Each run then
takes 150 updates at 3e-4: of 16 prompts x 8 samples under GRPO, and of 128 prompts in distillation. The score is the
share of right samples on 400 other sums, by transformers' `generate`.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from common import measured, run_recipe

UPDATES = 150
LR = 3e-4
MAX_TOKENS = 4
HELD_OUT = 400
SAMPLES_SCORED = 8
END = "<end>"
METHODS = ("grpo", "random", "distill")

Row = dict[str, str]


def grpo(completions: list[str], answer: list[str], **others: Any) -> list[float]:
    return [float(reply == right) for reply, right in zip(completions, answer, strict=True)]


def chance(completions: list[str], **others: Any) -> list[float]:
    return [float(random.random() < 0.5) for _ in completions]


def make_tokenizer() -> Any:
    vocabulary = {text: index for index, text in enumerate([END, *"0123456789+="])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=END, pad_token=END)


@torch.no_grad()
def accuracy(model: Any, words: Any, rows: list[Row]) -> float:
    rows = rows * SAMPLES_SCORED
    prompts = torch.tensor(words([row["prompt"] for row in rows]).input_ids)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": MAX_TOKENS, "pad_token_id": 0}
    written = model.eval().generate(prompts, attention_mask=torch.ones_like(prompts), **options)
    replies = words.batch_decode(written[:, prompts.shape[1] :], skip_special_tokens=True)
    return sum(grpo(replies, [row["answer"] for row in rows])) / len(rows)


def teach(folder: Path, words: Any, rows: list[Row]) -> None:
    """Write `student` and `teacher`: one model, early and late."""
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(words), bos_token_id=None, eos_token_id=0, **sizes)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    texts = words([row["prompt"] + row["answer"] + END for row in rows], padding=True, return_tensors="pt")
    labels = texts.input_ids.masked_fill(texts.attention_mask == 0, -100)
    labels[:, : len(rows[0]["prompt"])] = -100
    for name, wanted in (("student", 0.25), ("teacher", 0.9)):
        while accuracy(model, words, rows[:100]) < wanted:
            for drawn in torch.randint(len(rows), (5, 128)):
                model.train()(texts.input_ids[drawn], labels=labels[drawn]).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        model.save_pretrained(folder / name)
        words.save_pretrained(folder / name)


def ours(folder: Path, method: str, seed: int) -> Any:
    flags = ["--model.name", folder / "student", "--data.path", folder / "rows.jsonl", "--data.separator", ""]
    flags += f"--duration {UPDATES} --optim.lr {LR} --rollout.max-tokens {MAX_TOKENS} --seed {seed}".split()
    flags += ["--data.val-fraction", "0", "--sample.tokens", "0"]
    if method == "distill":
        flags += ["--objective", "distill", "--teacher", folder / "teacher", "--batch-size", 128]
    else:
        reward = f"{__file__}:{'grpo' if method == 'grpo' else 'chance'}"
        flags += ["--objective", "grpo", "--reward", reward, "--batch-size", 16]
    run_recipe("lm", folder / method, *flags)
    measured("-m", "accel_trainer", "export", folder / method, "--to", folder / f"{method}-export")
    return transformers.AutoModelForCausalLM.from_pretrained(folder / f"{method}-export")


def theirs(folder: Path, method: str, seed: int, rows: list[Row]) -> Any:
    import datasets
    import trl

    settings = {"max_steps": UPDATES, "learning_rate": LR, "max_completion_length": MAX_TOKENS, "seed": seed}
    settings |= {"per_device_train_batch_size": 128, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    settings |= {"output_dir": folder / "trl", "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    student = str(folder / "student")
    data = {"train_dataset": datasets.Dataset.from_list(rows)}
    if method == "distill":
        teacher = str(folder / "teacher")
        trainer = trl.DistillationTrainer(student, teacher, args=trl.DistillationConfig(**settings), **data)
    else:
        trainer = trl.GRPOTrainer(student, grpo if method == "grpo" else chance, trl.GRPOConfig(**settings), **data)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return trainer.model


def compare(seed: int, with_trl: bool, folder: Path) -> None:
    torch.manual_seed(seed)
    rows = [{"prompt": f"{a}+{b}=", "answer": str(a + b)} for a in range(10, 100) for b in range(10, 100)]
    random.Random(seed).shuffle(rows)
    scored, trained = rows[:HELD_OUT], rows[HELD_OUT:]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in trained))
    words = make_tokenizer()
    teach(folder, words, trained)
    before = accuracy(transformers.AutoModelForCausalLM.from_pretrained(folder / "student"), words, scored)
    for method in METHODS:
        after = accuracy(ours(folder, method, seed), words, scored)
        line = f"seed {seed}  {method:8} before {before:.3f}  ours {after:.3f}"
        if with_trl:
            line += f"  TRL {accuracy(theirs(folder, method, seed, trained), words, scored):.3f}"
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--trl", action=argparse.BooleanOptionalAction, default=True)
    asked = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for seed in range(asked.seeds):
        with tempfile.TemporaryDirectory() as folder:
            compare(seed, asked.trl, Path(folder))
