"""Time to quality on Tiny Shakespeare, against nanoGPT's CPU recipe rebuilt from transformers' GPT-2."""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path

from common import ACCELERATE_LAUNCH, ROOT, real_data, run_recipe, spread, timed

CONTEXT, BATCH = 64, 12
TEXT = "text/tinyshakespeare.txt"
PEERS = {"nanogpt": 2000, "nanogpt-tuned": 1100}


def peer_lr(name: str, step: int) -> float:
    steps = PEERS[name]
    if name == "nanogpt-tuned":
        return 4e-3 * min((step + 1) / 100, 1, (steps - step) / (steps / 2))
    return 1e-3 * (step + 1) / 101 if step < 100 else 1e-4 + 4.5e-4 * (1 + math.cos(math.pi * (step - 100) / 1900))


def train_peer(name: str, seed: int) -> dict[str, float]:
    import torch
    import torch.nn.functional as F
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    text = real_data(TEXT).read_text()
    ids = {character: index for index, character in enumerate(sorted(set(text)))}
    train, val = torch.tensor([ids[character] for character in text]).tensor_split([int(0.9 * len(text))])
    sizes = {"vocab_size": len(ids), "n_positions": CONTEXT, "n_embd": 128, "n_layer": 4, "n_head": 4}
    plain = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
    # nanoGPT uses torch's own GELU, which is faster than GPT-2's default here.
    model = GPT2LMHeadModel(GPT2Config(**sizes, **plain, activation_function="gelu", use_cache=False))
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

    began = time.perf_counter()
    for step in range(PEERS[name]):
        window = train[torch.randint(len(train) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
        F.cross_entropy(model(window[:, :-1]).logits.flatten(0, 1), window[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = peer_lr(name, step)
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - began

    windows = val.unfold(0, CONTEXT + 1, CONTEXT)
    with torch.no_grad():
        pairs = ((model(part[:, :-1]).logits.flatten(0, 1), part[:, 1:].flatten()) for part in windows.split(96))
        loss = sum(F.cross_entropy(*pair, reduction="sum").item() for pair in pairs) / windows[:, 1:].numel()
    return {"loss": loss, "train_seconds": seconds, "tokens": PEERS[name] * BATCH * CONTEXT}


def measure(name: str, seed: int) -> dict[str, float]:
    if name in PEERS:
        output, seconds = timed(__file__, "--peer", name, "--seed", seed)
        return json.loads(output.splitlines()[-1]) | {"wall_seconds": seconds}
    with tempfile.TemporaryDirectory() as folder:
        flags = "--config", ROOT / f"recipes/configs/{name}.toml", "--data.path", real_data(TEXT), "--seed", seed
        on_the_cpu = "--device", "cpu", "--precision", "fp32"
        summary = run_recipe("lm", Path(folder), *flags, *on_the_cpu, launcher=ACCELERATE_LAUNCH)
    return summary | {"loss": summary["metrics"]["val/loss"], "tokens": summary["tokens_seen"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=["lm_shakespeare_fast", *PEERS, "lm_shakespeare"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer", choices=PEERS, help=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, default=0, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        print(json.dumps(train_peer(options.peer, options.seed)))
        return

    rounds = [{name: measure(name, seed) for name in options.recipes} for seed in range(options.repeats)]
    first = options.recipes[0]
    for name in options.recipes:
        print(f"{name}: {rounds[0][name]['tokens']:,} tokens, loss {spread([r[name]['loss'] for r in rounds], 3)}")
        for key in ("train_seconds", "wall_seconds"):
            ratios = [r[name][key] / r[first][key] for r in rounds]
            print(f"  {key} {spread([r[name][key] for r in rounds], 1)}, {spread(ratios, 1)} times {first}")


if __name__ == "__main__":
    main()
