"""Generating against transformers' `generate` with left padding: SmolLM2-135M-Instruct, GSM8K's questions, fp32.

python lm_generate.py     64 prompts with 8 samples each, in turns; and whether the greedy replies are the same
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from common import measured, spread
from lm_tuning import SMOL, gsm8k_chats

SAMPLES = 8
GREEDY_PROMPTS = 16

Replies = list[list[int]]


def ours(prompts: list[list[int]], max_tokens: int, temperature: float, rows: int) -> tuple[float, Replies]:
    from accel_trainer import load
    from accel_trainer.tasks.lm.generation.sampling import Sampling

    run: Any = load(SMOL, flags=["--precision", "fp32"])
    prompter = run.task.prompter
    engine = prompter.engine(run.model)
    began = time.perf_counter()
    with torch.no_grad():
        written = engine.generate(
            prompter.numbered(prompts), Sampling(max_tokens, temperature), SAMPLES if temperature else 1
        )
    return time.perf_counter() - began, [reply for replies in written for reply in replies]


def theirs(prompts: list[list[int]], max_tokens: int, temperature: float, rows: int) -> tuple[float, Replies]:
    """It gets the matrix products that we do, and prompts in order of length, in batches of so many rows."""
    import transformers

    from accel_trainer.runtime import hardware, processor

    words = transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    hardware.keep_freed_memory()
    processor.choose_fp32_products(model)
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "num_return_sequences": SAMPLES}
    at_once = rows // SAMPLES if temperature else rows
    replies = []
    began = time.perf_counter()
    for first in range(0, len(prompts), at_once):
        batch = words.pad({"input_ids": prompts[first : first + at_once]}, return_tensors="pt")
        tokens = model.generate(**batch, max_new_tokens=max_tokens, **sampling if temperature else {})
        replies += tokens[:, batch.input_ids.shape[1] :].tolist()
    end = words.eos_token_id
    return time.perf_counter() - began, [reply[: reply.index(end) + 1] if end in reply else reply for reply in replies]


def one_side(options: argparse.Namespace) -> None:
    import transformers

    words = transformers.AutoTokenizer.from_pretrained(SMOL)
    questions = [chat["messages"][:1] for chat in gsm8k_chats(options.prompts)]
    prompts = sorted(words.apply_chat_template(questions, add_generation_prompt=True).input_ids, key=len)
    side = {"ours": ours, "generate": theirs}[options.side]
    seconds, replies = side(prompts, options.max_tokens, 1.0, options.rows)
    _, greedy = side(prompts[:: max(1, len(prompts) // GREEDY_PROMPTS)], options.max_tokens, 0.0, options.rows)
    print(json.dumps({"speed": sum(map(len, replies)) / seconds, "greedy": greedy}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--rows", type=int, default=128, help="in each of the peer's batches")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--side", choices=["ours", "generate"], help="run one side once")
    options = parser.parse_args()
    if options.side:
        one_side(options)
        return
    flags = ["--prompts", options.prompts, "--max-tokens", options.max_tokens, "--rows", options.rows]
    turns: dict[str, list[dict[str, Any]]] = {"ours": [], "generate": []}
    for _ in range(options.rounds):
        for side, own in turns.items():
            output, _, memory = measured(Path(__file__), *flags, "--side", side)
            own.append(json.loads(output.splitlines()[-1]) | {"memory": memory})
    for side, own in turns.items():
        speed, memory = (spread([turn[key] for turn in own], 0) for key in ("speed", "memory"))
        print(f"{side}: {speed} tokens/s, {memory} MiB")
    pairs = list(zip(*turns.values(), strict=True))
    same = [a == b for a, b in zip(pairs[0][0]["greedy"], pairs[0][1]["greedy"], strict=True)]
    print(f"ours has {spread([a['speed'] / b['speed'] for a, b in pairs])} of its speed")
    print(f"{sum(same)} of {len(same)} greedy replies are the same")


if __name__ == "__main__":
    main()
