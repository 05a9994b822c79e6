"""Whether this checkout gives a commit's results bit for bit, on this machine.

python same_results.py COMMIT                  the golden cases of tests/pinned.py, and the other paths below
python same_results.py COMMIT --only  lm_ fsdp  the cases whose names begin so

Compared: every logged number that is not a time or a size in memory, the final checkpoint's tensors and identity,
the summary, the run folder's name and files, and what `evaluate` and `predict` give.
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

from common import ROOT, check_out

sys.path.insert(0, str(ROOT / "tests"))

import conftest  # noqa: F401 (the tests' environment)
import harness
import pinned
from pinned import DECODER, DETECTION, HERE, PROMPT, TRAFFIC, Case

TRANSFORMERS = ("gpt2", "gemma2", "cohere", "phi", "mixtral", "mamba")
CHATS = f"--data.path {HERE}/chats.jsonl --batch-size 4 --sample.tokens 4"
SUMS = f"--data.path {HERE}/sums.txt"
OWN = "--trust-code"
CASES = (
    pinned.CASES
    | pinned.TODAY
    | {
        **{f"lm_{kind}": Case(f"lm --model.name {HERE}/{kind} {CHATS}", PROMPT) for kind in TRANSFORMERS},
        "lm_bf16": Case(f"lm --model.name {HERE}/gemma2 {CHATS} --precision bf16 --activation-checkpointing", PROMPT),
        "lm_fp16": Case(f"lm --model.name {HERE}/phi {CHATS} --precision fp16 --micro-batch-size 2", PROMPT),
        "lm_bpe_ddp": Case(
            f"{DECODER} {CHATS} --data.context 64 --data.tokenizer bpe --data.vocab-size 300", PROMPT, 2
        ),
        "lm_own": Case(f"lm {SUMS} --model.name own_models:Bigram", f"{PROMPT} {OWN}"),
        "lm_own_shifting": Case(f"lm {SUMS} --model.name own_models:gpt2", f"{PROMPT} {OWN}"),
        "traffic_own": Case(
            f"{TRAFFIC} --model.name own_models:LinearForecaster --loss.name huber", f"flows.csv {OWN}"
        ),
        "traffic_ddp": Case(f"{TRAFFIC} --loss.weight-penalty 0.1 --eval.track-test", "flows.csv", 2),
        "detection_own": Case(f"{DETECTION} --model.name own_models:detector", f"shapes/test --min-score 0.1 {OWN}"),
        "detection_timm": Case(f"{DETECTION} --model.backbone test_resnet --model.no-pretrained", "shapes/test", 2),
    }
)
UNSTEADY = re.compile("second|_mib|tflops|usage|epoch_began|run_id")


def steady(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not UNSTEADY.search(name)}


def results_of(case: Case) -> dict[str, Any]:
    run = pinned.train(case)
    checkpoint = harness.checkpoint(run, pinned.UPDATES)
    state = json.loads((checkpoint / "state.json").read_text())
    tensors = [*checkpoint.glob("*.safetensors"), *run.glob("*st/model.safetensors"), *run.glob("predictions/*")]
    return {
        "files": sorted(map(str, run.rglob("*"))),
        "rows": [steady(row) for row in harness.rows(run)],
        "summary": steady(harness.summary(run)),
        "state": steady(state) | {"counters": steady(state["counters"])},
        "tensors": {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in tensors},
        "scores": json.loads(harness.cli("evaluate", run, OWN, "--device cpu --precision fp32").stdout),
        "prediction": pinned.prediction(run, case),
    }


def record(inputs: Path, names: list[str], output: Path) -> None:
    # The harness's short cuts go by today's modules, and this may be another commit.
    harness.FORKS.set_forkserver_preload(["torch._dynamo", "transformers.modeling_utils", "matplotlib.figure", "peft"])
    os.environ[harness.DRAWS_CHARTS] = "1"
    results = {}
    for name in names:
        with tempfile.TemporaryDirectory() as folder, chdir(shutil.copytree(inputs, Path(folder, "work"))):
            os.environ["ACCEL_TRAINER_CACHE"] = str(Path(folder, "cache"))
            results[name] = results_of(CASES[name])
    output.write_text(json.dumps(results))


def results_in(checkout: Path, inputs: Path, names: list[str]) -> dict[str, Any]:
    """From a new process, which imports the package of `checkout`."""
    output = inputs.with_name("results.json")
    call = f"import same_results as s; s.record(s.Path({str(inputs)!r}), {names!r}, s.Path({str(output)!r}))"
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    subprocess.run([sys.executable, "-c", call], cwd=ROOT / "benchmarks", env=environment, check=True)
    return json.loads(output.read_text())


def differences(before: Any, now: Any, place: str) -> list[str]:
    """A key or a file that only the present code has is no difference."""
    if isinstance(before, dict) and isinstance(now, dict):
        return [line for key in before for line in differences(before[key], now.get(key), f"{place}/{key}")]
    if place.endswith(("/files", "/exhibits")):
        return [f"{place}: {file} is gone" for file in before if file not in now]
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        return differences(dict(enumerate(before)), dict(enumerate(now)), place)
    return [] if before == now else [f"{place}: {before!r} -> {now!r}"]


def main() -> None:
    import tiny_models

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("--only", nargs="+", default=[""])
    options = parser.parse_args()
    names = [name for name in CASES if name.startswith(tuple(options.only))]
    with tempfile.TemporaryDirectory() as folder:
        check_out(options.commit, folder)
        inputs = pinned.copy_inputs(Path(folder, "inputs"))
        for kind in TRANSFORMERS:
            tiny_models.save(kind, inputs / kind)
        before = results_in(Path(folder), inputs, names)
        now = results_in(ROOT.absolute(), inputs, names)

    differing = {name: differences(before[name], now[name], name) for name in names}
    for name, lines in differing.items():
        print("\n".join(lines[:5]) or f"{name}: bit-identical")
    if any(differing.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
