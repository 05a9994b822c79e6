"""For a machine with a GPU. Neither needs the network.

python gpu.py check                the GPU tests, and a table of memory and speed; sized for ten minutes on an H100
python gpu.py papers --out DIR     the published AGCRN, STG-NCDE and DCRNN presets on PEMS08; again, it resumes

With --tiny, either runs at a size for a CPU, which shows only that the script works.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from common import ROOT, measured, real_data, run_recipe
from size import plan, write_config

from accel_trainer import text_table

Row = tuple[str, str]

FORECASTERS = ("mixer", "stid", "agcrn", "stgncde", "dcrnn")
BRIEFLY = "--log.every 1 --eval.every 0 --eval.max-examples 16"
TINY_PAPER = "--duration 1 --batch-size 2 --model.width 4 --eval.every 0 --data.split 500 1 1"
#: Test MAE, RMSE and MAPE on PEMS08. The first two are as STIDGCN quotes their papers, and DCRNN's is BasicTS's.
PUBLISHED = {"agcrn": "15.95 / 25.22 / 10.09", "stgncde": "15.45 / 24.81 / 9.92", "dcrnn": "15.23 / 24.17 / 10.21"}


def gpu_tests(scratch: Path, tiny: bool) -> Iterator[Row]:
    """Among them are all three recipes in bf16 and fp16."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", "0" if tiny else "10"]
    files = ["tests/test_gpu.py", "tests/test_each_device.py"]
    output = subprocess.run([*command, *files], cwd=ROOT, capture_output=True, text=True, check=False).stdout
    print(output)
    yield "GPU tests", output.splitlines()[-1]


def examples_per_second(recipe: str, flags: str, out: Path, updates: int) -> str:
    summary = run_recipe(recipe, out, *f"{flags} {BRIEFLY} --duration {updates} --wandb.mode disabled".split())
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    speeds = [row["train/examples_per_second"] for row in rows if "train/examples_per_second" in row]
    return f"{statistics.median(speeds[len(speeds) // 2 :]):,.0f} examples/s, {summary['skipped_updates']} skipped"


def recipes(scratch: Path, tiny: bool) -> Iterator[Row]:
    """On their synthetic data, or Python's manual."""
    jobs = [(recipe, f"--precision {precision}") for recipe in ("lm", "detection") for precision in ("bf16", "fp16")]
    jobs += [("traffic", "--precision fp16"), *(("traffic", f"--model.name {name}") for name in FORECASTERS)]
    for number, (recipe, flags) in enumerate(jobs[-4:-3] if tiny else jobs):
        yield f"{recipe} {flags}", examples_per_second(recipe, flags, scratch / f"recipe-{number}", 2 if tiny else 30)


def planned_memory(scratch: Path, tiny: bool) -> Iterator[Row]:
    model = "--model.width 16" if tiny else f"--model.name {write_config('1b', scratch / '1b')} --data.context 2048"
    flags = f"{model} --data.tokenizer byte --batch-size 4 --optim.name adamw --activation-checkpointing"
    planned = plan(flags)["training_gib"]
    short = f"{flags} {BRIEFLY} --duration 3 --sample.tokens 0 --wandb.mode disabled"
    usage = run_recipe("lm", scratch / "planned", *short.split())["usage"]
    yield "plan for a 1B Llama", f"{planned:.2f} GiB planned, {usage.get('peak_gpu_memory_mib', 0) / 1024:.2f} measured"


def language_models(scratch: Path, tiny: bool) -> Iterator[Row]:
    for case in ["tiny"] if tiny else ["gpt2-small", "1b"]:
        output, _, _ = measured(Path(__file__).with_name("lm_speed.py"), case, "--rounds", 1)
        for line in output.splitlines():
            loop, _, result = line.partition(": ")
            if "tokens/s" in result:
                yield f"{case}, {loop}", result


def check(tiny: bool) -> None:
    parts: list[Callable[[Path, bool], Iterator[Row]]] = [gpu_tests, planned_memory, language_models, recipes]
    began = time.monotonic()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for part in parts:
            try:
                for row in part(Path(scratch), tiny):
                    print(*row, sep=": ", flush=True)
                    rows.append(row)
            except SystemExit as failure:  # The other parts are still wanted.
                print(failure)
                rows.append((part.__name__, "FAILED"))
    print(text_table(["what", "result"], [*rows, ("in all", f"{time.monotonic() - began:.0f} s")]))


def papers(out: Path, tiny: bool) -> None:
    data = ["--data.path", real_data("traffic/pems08/PEMS08.npz")]
    small = TINY_PAPER.split() if tiny else []
    rows = []
    for name, published in PUBLISHED.items():
        own = []
        if name == "dcrnn":  # Its preset has METR-LA's split.
            own = ["--data.graph", real_data("traffic/pems08/PEMS08.csv"), "--data.split", "6", "2", "2"]
        summary = run_recipe("traffic", out / name, "--config", f"traffic_{name}", *data, *own, *small)
        if summary["status"] == "preempted":
            sys.exit(f"{name} was stopped at update {summary['step']}. The same command goes on.")
        ours = " / ".join(f"{summary['metrics'][f'test/{metric}']:.2f}" for metric in ("mae", "rmse", "mape"))
        rows.append((name, ours, published, f"{summary['epochs']:.0f}", f"{summary['train_seconds'] / 60:.0f}"))
    print(text_table(["model", "test MAE / RMSE / MAPE", "published", "epochs", "minutes"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("check", "papers"))
    parser.add_argument("--out", type=Path, default=Path("runs/papers"))
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if options.part == "check":
        check(options.tiny)
    else:
        papers(options.out, options.tiny)


if __name__ == "__main__":
    main()
