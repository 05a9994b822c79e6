"""Tokens per second and peak memory against other loops, in turns, on the same weights and examples.

python lm_speed.py 16m          a Llama of 16M parameters with 50,257 tokens, on synthetic text
python lm_speed.py gsm8k        fine-tuning distilgpt2, each loop with its own defaults
python lm_speed.py gpt2-small   for a GPU: it needs no network
python lm_speed.py 1b           the same for a Llama of 1.1B parameters
python lm_speed.py tiny         the same at a size for a test
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import ROOT, measured, real_data, spread


class Case(NamedTuple):
    model_type: str
    settings: dict[str, Any]
    context: int
    batch_size: int
    updates: int
    warm_up: int  # Updates that are not timed.
    rounds: int
    peers: tuple[str, ...]


NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "n_positions": 1025}
LLAMA = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
LLAMA_1B = {"num_hidden_layers": 22, "hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32}
LLAMA_1B |= {"num_key_value_heads": 8, "vocab_size": 32000, "max_position_embeddings": 2049}
TINY = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 3000}
CASES = {
    "16m": Case("llama", LLAMA | {"tie_word_embeddings": True}, 256, 8, 7, 2, 3, ("Trainer", "Lightning", "bare")),
    "gpt2-small": Case("gpt2", NO_DROPOUT, 1024, 16, 60, 10, 2, ("Trainer", "compiled")),
    "1b": Case("llama", LLAMA_1B, 2048, 4, 16, 6, 2, ("Trainer", "compiled")),
    "tiny": Case("gpt2", NO_DROPOUT | TINY, 16, 2, 4, 1, 1, ("Trainer", "bare")),
    "gsm8k": Case("", {}, 512, 8, 7, 1, 2, ("Trainer",)),
}
LR = 1e-3


def synthetic(case: Case, folder: Path) -> list[str]:
    """A fresh model whose tokens are the words of a Zipf-distributed text. Returns the recipe's flags."""
    import tokenizers
    import transformers

    settings = {"vocab_size": 50257, "bos_token_id": 0, "eos_token_id": 0} | case.settings
    config = transformers.AutoConfig.for_model(case.model_type, **settings)
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(config.vocab_size)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "model")
    drawn = np.random.default_rng(0).zipf(1.2, (case.updates * case.batch_size + 1, case.context)) % config.vocab_size
    (folder / "text.txt").write_text("\n".join(" ".join(f"w{n}" for n in row) for row in drawn))
    plain = f"--optim.lr {LR} --optim.weight-decay 0 --schedule.name constant --schedule.warmup 0 --data.val-fraction 0"
    return ["--model.name", str(folder / "model"), "--data.path", str(folder / "text.txt"), *plain.split()]


def job_for(flags: list[str], folder: Path) -> dict[str, Any]:
    """The examples that the recipe will take, in its order."""
    from accel_trainer import parse
    from accel_trainer.data.order import ExampleOrder
    from accel_trainer.tasks.lm.config import LanguageModelConfig
    from accel_trainer.tasks.lm.task import LanguageModelTask

    config = parse(LanguageModelConfig, flags)
    task = LanguageModelTask(config)
    train: Any = task.dataset("train")
    val: Any = task.dataset("val")

    def row(data: Any, index: int) -> dict[str, list[int]]:
        if val is None:
            tokens = data.tokens[index * task.inputs.context :][: task.inputs.context + 1].tolist()
            return {"input_ids": tokens, "labels": [-100, *tokens[1:]]}
        tokens, trained = data.example(index)
        return {"input_ids": tokens.tolist(), "labels": np.where(trained, tokens, -100).tolist()}

    order = ExampleOrder(len(train), config.seed).indices(0, int(config.duration) * config.batch_size)
    return {
        "model": config.model.name,
        "folder": str(folder / "peer"),
        "batch_size": config.batch_size,
        "lr": config.optim.lr,
        "train": [row(train, index) for index in order],
        "val": [row(val, index) for index in range(len(val or ()))],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    case = CASES[options.case]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.case == "gsm8k":
            flags = ["--model.name", "distilbert/distilgpt2", "--data.path", str(real_data("text/gsm8k_2000.jsonl"))]
            flags += [
                "--data.prompt-field",
                "question",
                "--data.response-field",
                "answer",
                "--data.val-fraction",
                "0.012",
            ]
        else:
            flags = synthetic(case, folder) + ["--compile", "on"] * ("compiled" in case.peers)
        flags += f"--duration {case.updates} --batch-size {case.batch_size} --data.context {case.context}".split()
        flags += ["--log.every", "1", "--eval.every", "0", "--sample.tokens", "0", "--wandb.mode", "disabled"]
        job = job_for(flags, folder)
        (folder / "job.json").write_text(json.dumps(job))
        timed_rows = job["train"][case.warm_up * case.batch_size :]
        tokens = sum(label != -100 for row in timed_rows for label in row["labels"][1:])

        results: dict[str, list[dict[str, Any]]] = {name: [] for name in ("ours", *case.peers)}
        for turn in range(options.rounds or case.rounds):
            out = folder / f"run-{turn}"
            _, _, memory = measured(ROOT / "recipes/lm.py", *flags, "--out", out)
            rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
            steps = [row for row in rows if "train/loss" in row][case.warm_up :]
            seconds = sum(case.batch_size / row["train/examples_per_second"] for row in steps)
            val = next((row["val/loss"] for row in reversed(rows) if "val/loss" in row), None)
            results["ours"].append(
                {"speed": tokens / seconds, "memory": memory, "loss": steps[-1]["train/loss"], "val": val}
            )
            for peer in case.peers:
                output, _, memory = measured(Path(__file__).with_name("lm_peers.py"), peer, folder / "job.json")
                found = json.loads(output.splitlines()[-1])
                results[peer].append(
                    found | {"speed": tokens / sum(found["seconds"][case.warm_up - 1 :]), "memory": memory}
                )

    share = statistics.median(row.get("train/share_of_peak", 0) for row in steps) / results["ours"][-1]["speed"]
    for name, turns in results.items():
        speeds, pairs = [turn["speed"] for turn in turns], list(zip(results["ours"], turns, strict=True))
        line = f"{name}: {spread(speeds, 0)} tokens/s, {spread([turn['memory'] for turn in turns], 0)} MiB"
        line += f", {100 * share * statistics.median(speeds):.0f}% of peak" * bool(share)
        line += f", last loss {turns[-1]['loss']:.4f}" + (
            f", validation {turns[-1]['val']:.4f}" if turns[-1]["val"] else ""
        )
        if name != "ours":
            line += f"; ours has {spread([a['speed'] / b['speed'] for a, b in pairs])} of its speed"
            line += f" in {spread([a['memory'] / b['memory'] for a, b in pairs])} of its memory"
        print(line)


if __name__ == "__main__":
    main()
