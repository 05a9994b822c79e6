"""Tokens per second and peak memory against other loops, in turns, on the same weights and examples.

python lm_speed.py 16m          a Llama of 16M parameters with 50,257 tokens, on synthetic text
python lm_speed.py gsm8k        fine-tuning distilgpt2, each loop with its own defaults
python lm_speed.py gpt2-small   for a GPU: it needs no network
python lm_speed.py 1b           the same for a Llama of 1.1B parameters
python lm_speed.py tiny         the same at a size for the pretend GPU

On a GPU the memory is the GPU's. Each turn's result is printed as it comes, and then the medians.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import timeit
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
    "16m": Case("llama", LLAMA | {"tie_word_embeddings": True}, 256, 8, 12, 3, 3, ("Trainer", "bare")),
    "gpt2-small": Case("gpt2", NO_DROPOUT, 1024, 16, 60, 10, 2, ("Trainer", "compiled")),
    "1b": Case("llama", LLAMA_1B, 2048, 4, 16, 6, 2, ("Trainer", "compiled")),
    "tiny": Case("gpt2", NO_DROPOUT | TINY, 16, 2, 4, 1, 1, ("Trainer", "compiled")),
    "gsm8k": Case("", {}, 512, 8, 7, 1, 2, ("Trainer",)),
}
LR = 1e-3
FLOPS_16M = 6 * 16_028_000 + 6 * 4 * 256 * 256  # For a token: the matrices, and causal attention in four layers.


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
        tokens, trained = data.examples(index)[0]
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
    # With more than one GPU in sight, Trainer would use them all.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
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
                "--data.split-by",
                "position",
            ]
        else:
            flags = synthetic(case, folder) + ["--compile", "on"] * ("compiled" in case.peers)
        flags += f"--duration {case.updates} --batch-size {case.batch_size} --data.context {case.context}".split()
        flags += ["--log.every", "1", "--eval.every", "0", "--sample.tokens", "0", "--wandb.mode", "disabled"]
        flags += ["--log.peak-tflops", "0.001"] * (options.case == "tiny")  # The pretend GPU has none.
        job = job_for(flags, folder)
        (folder / "job.json").write_text(json.dumps(job))
        timed_rows = job["train"][case.warm_up * case.batch_size :]
        tokens = sum(label != -100 for row in timed_rows for label in row["labels"][1:])

        results: dict[str, list[dict[str, Any]]] = {name: [] for name in ("ours", *case.peers)}
        for turn in range(1, 1 + (options.rounds or case.rounds)):
            for name, turns in results.items():
                found = ours(flags, folder / "run", case) if name == "ours" else peer(name, folder / "job.json", case)
                if options.case == "16m" and name == "ours":
                    found["share_of_peak"] = FLOPS_16M * tokens / found["seconds"] / bare_products()
                turns.append(found | {"speed": tokens / found["seconds"]})
                print(f"{name}, turn {turn}: {described([turns[-1]], results['ours'][-1:])}", flush=True)
    for name, turns in results.items():
        print(f"{name}: {described(turns, results['ours'])}")


def bare_products() -> float:
    """The FLOP/s of large matrix products on this CPU, in the quicker precision."""
    import torch
    from lm_peers import BF16

    side, repeats = 2048, 40
    matrix = torch.randn(side, side, dtype=torch.bfloat16 if BF16 else torch.float32)
    matrix @ matrix
    return 2 * side**3 * repeats / timeit.timeit(lambda: matrix @ matrix, number=repeats)


def ours(flags: list[str], out: Path, case: Case) -> dict[str, Any]:
    _, _, host_memory = measured(ROOT / "recipes/lm.py", *flags, "--out", out)
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    usage = json.loads((out / "summary.json").read_text())["usage"]
    shutil.rmtree(out)
    steps = [row for row in rows if "train/loss" in row][case.warm_up :]
    seconds = [case.batch_size / row["train/examples_per_second"] for row in steps]
    shares = [row.get("train/share_of_peak", 0) for row in steps]
    return {
        "seconds": sum(seconds),
        "share_of_peak": statistics.fmean(shares, seconds),
        "memory": usage.get("peak_gpu_memory_mib", host_memory),
        "loss": steps[-1]["train/loss"],
        "val": next((row["val/loss"] for row in reversed(rows) if "val/loss" in row), None),
    }


def peer(name: str, job: Path, case: Case) -> dict[str, Any]:
    output, _, host_memory = measured(Path(__file__).with_name("lm_peers.py"), name, job)
    found = json.loads(output.splitlines()[-1])
    return found | {"seconds": sum(found["seconds"][case.warm_up - 1 :]), "memory": found["gpu_mib"] or host_memory}


def described(turns: list[dict[str, Any]], own_turns: list[dict[str, Any]]) -> str:
    """A peer does the same arithmetic for each token, so its share of the peak (MFU) follows from its speed."""
    pairs = list(zip(own_turns, turns, strict=True))
    line = (
        f"{spread([turn['speed'] for turn in turns], 0)} tokens/s, {spread([turn['memory'] for turn in turns], 0)} MiB"
    )
    if share := statistics.median(own["share_of_peak"] * turn["speed"] / own["speed"] for own, turn in pairs):
        line += f", {share:.0%} of peak"
    line += f", last loss {turns[-1]['loss']:.4f}"
    if turns[-1]["val"]:
        line += f", validation {turns[-1]['val']:.4f}"
    if turns != own_turns:
        line += f"; ours has {spread([own['speed'] / turn['speed'] for own, turn in pairs])} of its speed"
        line += f" in {spread([own['memory'] / turn['memory'] for own, turn in pairs])} of its memory"
    return line


if __name__ == "__main__":
    main()
