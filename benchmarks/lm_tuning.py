"""Fine-tuning against other loops: in turns, each in its own process, with the same model, examples and optimizer.

python lm_tuning.py sft           GSM8K chats on a Llama of 16M parameters, against transformers.Trainer
python lm_tuning.py lora          the same with LoRA on SmolLM2-135M
python lm_tuning.py dpo           an epoch of PandaLM pairs on the 16M Llama, against a plain loop with two models
python lm_tuning.py prepare       tokenising 100,000 chats, against TRL's SFTTrainer
python lm_tuning.py preferences   no race: what DPO on PandaLM does for SmolLM2-135M. Further flags go to the recipe
"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import ROOT, measured, real_data, run_recipe, spread
from lm_speed import LLAMA

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER = "distilbert/distilgpt2"
# TRL finds the assistant's tokens by the generation block.
TEMPLATE = (
    "{% for m in messages %}{{ m.role + ':\\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content + eos_token }}{% endgeneration %}"
    "{% else %}{{ m.content + '\\n' }}{% endif %}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt }}"
)
EXAMPLES = {"sft": 64, "lora": 24, "dpo": 48, "prepare": 100_000}
BATCH_SIZE = 8
LR = 1e-4
LORA_RANK = 16
IGNORED = -100
SAME_AS_THE_PEERS = (
    f"--batch-size {BATCH_SIZE} --duration 1ep --optim.lr {LR} --optim.weight-decay 0 --optim.clip 1 "
    "--schedule.name constant --schedule.warmup 0 --data.val-fraction 0 "
    "--log.every 1 --sample.tokens 0 --wandb.mode disabled"
).split()

Row = dict[str, Any]


class Turn(NamedTuple):
    seconds: float
    memory: float  # The process's peak, in MiB.
    note: str  # What shows that both sides did the same work.


# Models and data


def small_llama(folder: Path) -> str:
    """Fresh weights, with GPT-2's 50,257 tokens."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "model")
    end = tokenizer.eos_token_id
    settings = {"vocab_size": len(tokenizer), "bos_token_id": end, "eos_token_id": end, "tie_word_embeddings": True}
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings, **LLAMA)).save_pretrained(folder / "model")
    return str(folder / "model")


def read_rows(path: Path) -> list[Row]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def write_rows(path: Path, rows: Iterable[Row]) -> str:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return str(path)


def gsm8k_chats(count: int) -> Iterable[Row]:
    """Beyond the file's end its problems come again, with numbers that keep every chat different."""
    problems = read_rows(real_data("text/gsm8k_2000.jsonl"))
    for index in range(count):
        problem = problems[index % len(problems)]
        number = f"{index}. " if index >= len(problems) else ""
        question = {"role": "user", "content": number + problem["question"]}
        yield {"messages": [question, {"role": "assistant", "content": number + problem["answer"]}]}


def pandalm_pairs(count: int) -> list[Row]:
    """Spread over the file, in which neighbours share their prompt."""
    pairs = read_rows(real_data("text/pandalm_pairs.jsonl"))
    return [pairs[index * len(pairs) // count] for index in range(count)]


def examples_of(flags: list[str]) -> list[Row]:
    """The recipe's epoch in its order, as transformers takes examples. A pair gives two."""
    from accel_trainer import Draw, ExampleOrder, Progress, parse
    from accel_trainer.tasks.lm.config import LanguageModelConfig
    from accel_trainer.tasks.lm.task import LanguageModelTask

    config = parse(LanguageModelConfig, [*flags, "--data.no-pack"])
    train: Any = LanguageModelTask(config).dataset("train")
    order = ExampleOrder(len(train), config.seed).indices(0, len(train))
    batch = train.batch(Draw(order, np.zeros_like(order), order.astype(np.uint64), Progress(0, 0, 1)))
    examples = []
    for inputs, targets in zip(batch["input_ids"].tolist(), batch["targets"].tolist(), strict=True):
        length = 1 + max(place for place, target in enumerate(targets) if target != IGNORED)
        examples.append({"input_ids": [*inputs[:length], targets[length - 1]], "labels": [IGNORED, *targets[:length]]})
    return examples


# The two sides


def with_empty_caches(side: Callable[[Path], Turn]) -> Turn:
    with tempfile.TemporaryDirectory() as name:
        os.environ["ACCEL_TRAINER_CACHE"] = os.environ["HF_DATASETS_CACHE"] = str(Path(name, "cache"))
        return side(Path(name))


def recipe(flags: list[str], untimed_updates: int, folder: Path) -> Turn:
    """Its updates, and any pass for DPO's reference."""
    run = folder / "run"
    _, _, memory = measured(ROOT / "recipes/lm.py", *flags, "--out", run)
    updates = [row for row in read_rows(run / "metrics.jsonl") if "train/loss" in row]
    seconds = sum(BATCH_SIZE / row["train/examples_per_second"] for row in updates[untimed_updates:])
    seconds += json.loads((run / "summary.json").read_text()).get("starting_pass_seconds", 0)
    return Turn(seconds, memory, f"last loss {updates[-1]['train/loss']:.4f}")


def script(side: str, job: Row, folder: Path) -> Turn:
    (folder / "job.json").write_text(json.dumps(job | {"folder": str(folder / "run")}))
    output, _, memory = measured(Path(__file__).with_name("lm_tuning_peers.py"), side, folder / "job.json")
    found = json.loads(output.splitlines()[-1])
    note = f"last loss {found['loss']:.4f}" if "loss" in found else f"{found['examples']:,} examples"
    return Turn(found["seconds"], memory, note)


def race(sides: dict[str, Callable[[Path], Turn]], rounds: int, amount: int, unit: str) -> list[Turn]:
    """Print each side's figures, and the ratios of the first's to the second's. Returns the first side's turns."""
    turns: dict[str, list[Turn]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            turns[name].append(with_empty_caches(side))
    for name, own in turns.items():
        speed = spread([amount / turn.seconds for turn in own], 1)
        print(f"{name}: {speed} {unit}/s, {spread([turn.memory for turn in own], 0)} MiB, {own[-1].note}")
    ours, theirs = turns.values()
    speed_ratios = [peer.seconds / own.seconds for own, peer in zip(ours, theirs, strict=True)]
    memory_ratios = [own.memory / peer.memory for own, peer in zip(ours, theirs, strict=True)]
    print(f"ours has {spread(speed_ratios)} of its speed in {spread(memory_ratios)} of its memory")
    return ours


# The comparisons


def sft(folder: Path, count: int, rounds: int, lora_rank: int = 0) -> None:
    model = SMOL if lora_rank else small_llama(folder)
    data = write_rows(folder / "chats.jsonl", gsm8k_chats(count))
    flags = ["--model.name", model, "--model.lora-rank", str(lora_rank), "--data.path", data, *SAME_AS_THE_PEERS]
    examples = examples_of(flags)
    job = {"model": model, "lora_rank": lora_rank, "batch_size": BATCH_SIZE, "lr": LR, "train": examples}
    after_the_first_update = examples[BATCH_SIZE:]
    tokens = sum(label != IGNORED for example in after_the_first_update for label in example["labels"])
    sides = {"ours": partial(recipe, flags, 1), "Trainer": partial(script, "trainer", job)}
    race(sides, rounds, tokens, "trained tokens")


def dpo(folder: Path, count: int, rounds: int) -> None:
    beta = 0.1
    model = small_llama(folder)
    data = write_rows(folder / "pairs.jsonl", pandalm_pairs(count))
    flags = ["--model.name", model, "--data.path", data, "--dpo.beta", str(beta), *SAME_AS_THE_PEERS]
    job = {"model": model, "beta": beta, "batch_size": BATCH_SIZE, "lr": LR, "train": examples_of(flags)}
    race({"ours": partial(recipe, flags, 0), "plain loop": partial(script, "plain_dpo", job)}, rounds, count, "pairs")


def prepare(folder: Path, count: int, rounds: int) -> None:
    model = small_llama(folder)
    job = {"model": model, "data": write_rows(folder / "chats.jsonl", gsm8k_chats(count))}
    sides = {"ours": partial(script, "our_preparation", job), "TRL": partial(script, "trl_preparation", job)}
    ours = race(sides, rounds, count, "chats")

    fewer = count // 10
    smaller_job = {"model": model, "data": write_rows(folder / "fewer.jsonl", gsm8k_chats(fewer))}
    smaller = with_empty_caches(partial(script, "our_preparation", smaller_job))
    print(f"our peak: {smaller.memory:.0f} MiB for {fewer:,} chats, and {ours[-1].memory:.0f} MiB for {count:,}")


def preferences(run: Path, further_flags: list[str]) -> None:
    """It uses the usual data cache, so that runs at other learning rates share the reference."""
    data = real_data("text/pandalm_pairs.jsonl")
    flags = ["--model.name", SMOL, "--data.path", data, "--data.val-fraction", 0.2, "--eval.every", "25%"]
    run_recipe("lm", run, *flags, "--data.split-by", "position", "--sample.tokens", 0, *further_flags)
    for row in read_rows(run / "metrics.jsonl"):
        if "val/loss" in row:
            print_preference_scores(f"update {row['step']:3}", row)
    print_preference_scores("the best, rounded to bf16", scores_after_rounding(run))


def scores_after_rounding(run: Path) -> Row:
    """Of the run's best weights as an export in bf16 holds them."""
    from accel_trainer import load
    from accel_trainer.checkpoint.weights import StoredWeights

    class RoundedWeights(StoredWeights):
        def tensors_for(self, model: Any) -> Row:
            return {name: tensor.bfloat16().to(tensor.dtype) for name, tensor in self.tensors().items()}

    loaded = load(run)
    loaded.weights = RoundedWeights.open(run)
    return loaded.evaluate()


def print_preference_scores(label: str, scores: Row) -> None:
    names = ("loss", "reward_accuracy", "reward_margin", "longer_accuracy")
    print(label, *(f"{name} {scores[f'val/{name}']:.3f}" for name in names), sep="  ")


def main() -> None:
    comparisons = {"sft": sft, "lora": partial(sft, lora_rank=LORA_RANK), "dpo": dpo, "prepare": prepare}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=[*comparisons, "preferences"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--examples", type=int, help=f"two or more batches of {BATCH_SIZE}. Default: {EXAMPLES}")
    parser.add_argument("--out", type=Path, help="for `preferences`: a run folder to keep, and to resume")
    options, further_flags = parser.parse_known_args()
    if further_flags and options.case != "preferences":
        parser.error(f"unknown arguments: {' '.join(further_flags)}")
    if options.examples is not None and (options.examples % BATCH_SIZE or options.examples <= BATCH_SIZE):
        parser.error(f"--examples must be two or more whole batches of {BATCH_SIZE}")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.case == "preferences":
            preferences(options.out or folder / "run", further_flags)
        else:
            os.environ["ACCEL_TRAINER_CACHE"] = str(folder / "cache")
            comparisons[options.case](folder, options.examples or EXAMPLES[options.case], options.rounds)


if __name__ == "__main__":
    main()
