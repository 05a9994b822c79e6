"""For a short time on a machine with a GPU. It runs from a checkout that is not installed, and needs no network.

The parts, most valuable first. Each is stopped after eight minutes, and writes each result as soon as it is known.

python gpu.py tests      the GPU tests
python gpu.py 1b         a Llama of 1.1B parameters: tokens/s, MFU and GPU memory, against Trainer and a compiled loop
python gpu.py gpt2       the same for GPT-2 small
python gpu.py memory     planned memory against measured, with each way of saving it
python gpu.py recipes    each recipe's examples per second
python gpu.py check      all of those in turn

python gpu.py wheels     beforehand, with a network: put into .wheels/ what an image for PyTorch usually lacks
python gpu.py papers     the published AGCRN, STG-NCDE and DCRNN presets on PEMS08, with no time limit. It resumes

With --tiny they run at a size for the pretend GPU or a CPU, which shows only that the script works.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from common import ROOT, real_data

BENCHMARKS = Path(__file__).parent
PART_SECONDS = 8 * 60 - 10
WHEELS = ROOT / ".wheels"
SMALL_LIBRARIES = ("pydantic", "pydantic_core", "annotated-types", "typing-inspection", "typing_extensions")
SMALL_LIBRARIES += ("tyro", "typeguard", "docstring_parser", "faster-coco-eval")

FORECASTERS = ("mixer", "stid", "agcrn", "stgncde", "dcrnn")
BRIEFLY = "--log.every 1 --eval.every 0 --eval.max-examples 16"
TINY_PAPER = "--duration 1 --batch-size 2 --model.width 4 --eval.every 0 --data.split 500 1 1"
#: Test MAE, RMSE and MAPE on PEMS08. The first two are as STIDGCN quotes their papers, and DCRNN's is BasicTS's.
PUBLISHED = {"agcrn": "15.95 / 25.22 / 10.09", "stgncde": "15.45 / 24.81 / 9.92", "dcrnn": "15.23 / 24.17 / 10.21"}
HARDWARE = """
import accelerate, torch, transformers
name = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
print(name, *(f"{each.__name__} {each.__version__}" for each in (torch, transformers, accelerate)), sep=", ")
"""


class FailedError(Exception):
    pass


class Part:
    """Runs Python in other processes until its time is up, and notes the results."""

    def __init__(self, name: str, out: Path, scratch: Path, tiny: bool, seconds: float) -> None:
        self.name = name
        self.out = out
        self.scratch = scratch
        self.tiny = tiny
        self.deadline = time.monotonic() + seconds
        self.has_failed = False

    def note(self, what: str, result: str) -> None:
        print(f"{self.name}: {what}: {result}", flush=True)
        with (self.out / "results.jsonl").open("a") as file:
            print(json.dumps({"part": self.name, "what": what, "result": result}), file=file)

    @contextlib.contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """After a failure, the other results are still wanted."""
        try:
            yield
        except FailedError as error:
            self.has_failed = True
            self.note(what, f"FAILED: {error}")

    def lines(self, *arguments: object) -> Iterator[str]:
        """What the command prints, as it comes. All of it also goes to the part's log."""
        if time.monotonic() >= self.deadline:
            raise FailedError("there was no time left")
        command = [sys.executable, *map(str, arguments)]
        process = psutil.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        timer = threading.Timer(min(self.deadline - time.monotonic(), threading.TIMEOUT_MAX), end, [process])
        timer.start()
        last = ""
        try:
            with (self.out / f"{self.name}.log").open("a", buffering=1) as log:
                for line in process.stdout:
                    log.write(line)
                    last = line.strip() or last
                    yield line.rstrip()
            status = process.wait()
        finally:
            timer.cancel()
            end(process)
        if status:
            raise FailedError("time ran out" if time.monotonic() >= self.deadline else f"{last} (see {self.name}.log)")

    def last_line(self, *arguments: object) -> str:
        return list(self.lines(*arguments))[-1]

    def train(self, recipe: str, flags: str, run: Path) -> dict[str, Any]:
        self.last_line("-m", "accel_trainer", recipe, *flags.split(), "--out", run)
        return json.loads((run / "summary.json").read_text())


def end(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


def tests(part: Part) -> None:
    workers = min(6, os.cpu_count() or 1)
    options = ["-q", "-n", workers, "-p", "at_once", "-p", "no:cacheprovider", "--tb=short"]
    for line in part.lines("-m", "pytest", "tests/gpu", *options):
        if line.startswith("result: "):
            part.note(*line.removeprefix("result: ").rsplit(": ", 1))


def language_model(part: Part) -> None:
    case = "tiny" if part.tiny else {"1b": "1b", "gpt2": "gpt2-small"}[part.name]
    for line in part.lines(BENCHMARKS / "lm_speed.py", case, "--rounds", 1 if case == "1b" or part.tiny else 2):
        if "tokens/s" in line:
            part.note(*line.split(": ", 1))
    part.note("goal", "1.5 times Trainer's speed, and 50% of an H100's peak")


def memory(part: Part) -> None:
    """Under --debug, since writing the checkpoints would take most of the time."""
    model = "--model.width 64" if part.tiny else "--model.width 2048 --model.layers 16 --model.heads 16"
    common = f"{model} --data.context {64 if part.tiny else 2048} --data.tokenizer byte --batch-size 4"
    common += " --optim.name adamw --sample.tokens 0"
    code = "import sys, torch; from accel_trainer.cli import main; main(sys.argv[1:])"
    code += "; print(torch.cuda.max_memory_allocated() / 2**30)"
    recomputing = "--activation-checkpointing"
    for saver in ("", recomputing, f"{recomputing} --cpu-offload", f"{recomputing} --optim.name adamw8bit"):
        flags = f"lm {common} {saver}".split()
        with part.trying(saver or "plain"):
            if "8bit" in saver and not importlib.util.find_spec("bitsandbytes"):
                part.note(saver, "skipped, without bitsandbytes")
                continue
            planned = json.loads(part.last_line("-m", "accel_trainer", "plan", *flags, "--json"))
            peak = max(planned["training_gib"], planned["evaluation_gib"])
            measured = float(part.last_line("-c", code, *flags, "--debug"))
            part.note(saver or "plain", f"{peak:.3f} GiB planned, {measured:.3f} measured")


def recipes(part: Part) -> None:
    """On their synthetic data, or Python's manual."""
    jobs = [(recipe, f"--precision {precision}") for recipe in ("lm", "detection") for precision in ("bf16", "fp16")]
    jobs += [("traffic", "--precision fp16"), *(("traffic", f"--model.name {name}") for name in FORECASTERS)]
    for number, (recipe, flags) in enumerate(jobs[:6:2] if part.tiny else jobs):
        with part.trying(f"{recipe} {flags}"):
            run = part.scratch / f"recipe-{number}"
            length = "--duration 2 --batch-size 2" if part.tiny else "--duration 30"
            summary = part.train(recipe, f"{flags} {BRIEFLY} {length}", run)
            rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
            speeds = [row["train/examples_per_second"] for row in rows if "train/examples_per_second" in row]
            speed = statistics.median(speeds[len(speeds) // 2 :])
            peak = summary["usage"].get("peak_gpu_memory_mib", 0)
            result = f"{speed:,.0f} examples/s, {peak:,.0f} MiB on the GPU, {summary['skipped_updates']} skipped"
            part.note(f"{recipe} {flags}", result)


def papers(part: Part) -> None:
    data = f"--data.path {real_data('traffic/pems08/PEMS08.npz')} {TINY_PAPER if part.tiny else ''}"
    for name, published in PUBLISHED.items():
        # DCRNN's preset has METR-LA's split.
        own = f"--data.graph {real_data('traffic/pems08/PEMS08.csv')} --data.split 6 2 2" if name == "dcrnn" else ""
        summary = part.train("traffic", f"--config traffic_{name} {own} {data}", part.out / name)
        if summary["status"] == "preempted":
            raise FailedError(f"{name} was stopped at update {summary['step']}. The same command goes on.")
        ours = " / ".join(f"{summary['metrics'][f'test/{metric}']:.2f}" for metric in ("mae", "rmse", "mape"))
        effort = f"{summary['epochs']:.0f} epochs in {summary['train_seconds'] / 60:.0f} minutes"
        part.note(name, f"test MAE / RMSE / MAPE {ours}, published {published}; {effort}")


SHORT_PARTS = {"tests": tests, "1b": language_model, "gpt2": language_model, "memory": memory, "recipes": recipes}


def download_wheels(python: str) -> None:
    platforms = [f"--platform=manylinux{kind}_x86_64" for kind in ("_2_28", "_2_17", "2014")]
    options = ["--no-deps", "--only-binary=:all:", f"--python-version={python}", *platforms, f"--dest={WHEELS}"]
    pins = f"--constraint={ROOT / 'constraints.txt'}"
    subprocess.run([sys.executable, "-m", "pip", "download", *options, pins, *SMALL_LIBRARIES], check=True)


def set_variables(scratch: Path) -> None:
    """For the other processes: the checkout and the wheels on their path, and no network."""
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch / "wheels")
    paths = [ROOT, BENCHMARKS, scratch / "wheels", os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    os.environ |= {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=(*SHORT_PARTS, "check", "wheels", "papers"))
    parser.add_argument("--out", type=Path, help="for results.jsonl and the logs; default: runs/gpu, or runs/papers")
    parser.add_argument("--python", default="3.12", help="for `wheels`: the version on the machine with the GPU")
    parser.add_argument("--seconds", type=float, default=PART_SECONDS, help="the time for each part")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if options.part == "wheels":
        return download_wheels(options.python)

    is_long = options.part == "papers"
    out = (options.out or Path("runs/papers" if is_long else "runs/gpu")).absolute()
    out.mkdir(parents=True, exist_ok=True)
    has_failed = False
    with tempfile.TemporaryDirectory() as scratch:
        set_variables(Path(scratch))
        for name in SHORT_PARTS if options.part == "check" else [options.part]:
            part = Part(name, out, Path(scratch), options.tiny, float("inf") if is_long else options.seconds)
            with part.trying("the part"):
                part.note("hardware", part.last_line("-c", HARDWARE))
                SHORT_PARTS.get(name, papers)(part)
            has_failed = has_failed or part.has_failed
    sys.exit(int(has_failed))


if __name__ == "__main__":
    main()
