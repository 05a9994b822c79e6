"""The traffic recipe end to end: PEMS08, the Metro counter, gaps, every model on Los-loop, and growth with size."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from common import real_data, run_recipe, spread

METRO = "--data.value-column traffic_volume --data.holidays US --data.timezone America/Chicago --data.horizon 24"
# Reduced sizes, so that each takes under a minute.
LOS_LOOP = {
    "stid": "--duration 300",
    "agcrn": "--duration 150 --batch-size 8 --model.width 16 --optim.name adamw --optim.lr 0.02",
    "stgncde": "--duration 100 --batch-size 4 --model.width 12 --model.node-dim 4 --optim.name adamw --optim.lr 0.01",
    "dcrnn": "--duration 120 --batch-size 4 --model.width 16 --model.layers 1 --model.sampling-decay 5 "
    "--optim.name adamw --optim.lr 0.02",
}


def run(label: str, *flags: object, with_gaps: bool = False) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        summary = run_recipe("traffic", Path(folder), *flags)
        under_gaps = errors_under_gaps(Path(folder)) if with_gaps else {}
    metrics = summary["metrics"]
    scores = " / ".join(f"{metrics[f'test/{name}']:.2f}" for name in ("mae", "rmse", "mape"))
    print(
        f"{label}: test {scores}, val MAE {metrics['val/mae']:.2f}, "
        f"last_value RMSE {summary['baselines']['last_value']['rmse']:.2f}; {summary['epochs']:.2f} epochs, "
        f"{summary['train_seconds']:.1f} s training, {summary['wall_seconds']:.1f} s in all, "
        f"{summary['usage']['peak_memory_mib']:.0f} MiB"
    )
    print(
        "  baselines' MAE:", {name: round(found["mae"], 2) for name, found in summary["baselines"].items()}, flush=True
    )
    for name, error in under_gaps.items():
        print(f"  {name}: MAE {error:.2f}, {error / metrics['test/mae'] - 1:+.1%}", flush=True)
    if "test/coverage" in metrics:
        print(f"  coverage {metrics['test/coverage']:.3f}", flush=True)
    return summary


def errors_under_gaps(folder: Path) -> dict[str, float]:
    """Test MAE when every window loses its last row, or when no sensor has any earlier reading."""
    import torch

    from accel_trainer import load

    trained: Any = load(folder)
    test = trained.task.dataset("test")
    sums = {"the last row missing": np.zeros(2), "no readings": np.zeros(2)}
    for windows in np.array_split(np.arange(len(test)), len(test) // 24):
        batch = test.at(windows)
        for name, total in sums.items():
            batch["readings"][:, -1] = torch.nan
            if name == "no readings":
                for key in {"readings", "earlier"} & set(batch):
                    batch[key][:] = torch.nan
            with torch.no_grad():
                errors = (trained.task.forward_pass(trained.model, batch).point - batch["truth"])[batch["scored"]]
            total += errors.abs().sum().item(), len(errors)
    return {name: total / count for name, (total, count) in sums.items()}


def over_seeds(label: str, seeds: int, *flags: object) -> None:
    found = [run(f"{label}, seed {seed}", *flags, "--seed", seed, with_gaps=seed == 0) for seed in range(seeds)]
    print(f"{label}: test MAE {spread([summary['metrics']['test/mae'] for summary in found])}", flush=True)


def pems08(preset: str, seeds: int) -> None:
    over_seeds(preset, seeds, "--config", preset, "--data.path", real_data("traffic/pems08/PEMS08.npz"))


def metro_flags() -> list[str]:
    return ["--data.path", str(real_data("traffic/metro/Metro_Interstate_Traffic_Volume.csv")), *METRO.split()]


def metro_by_lightgbm() -> None:
    """A row for each window and step ahead, with what our model is given, less the last 28 days, which harm it."""
    import lightgbm
    import torch

    from accel_trainer import parse
    from accel_trainer.tasks.traffic.config import TrafficConfig
    from accel_trainer.tasks.traffic.task import TrafficTask

    task: Any = TrafficTask(parse(TrafficConfig, [*metro_flags(), "--data.days-before", "1", "7", "14"]))

    def table(split: str) -> tuple[Any, Any]:
        windows = task.dataset(split)
        batch = windows.at(np.arange(len(windows.starts)))
        context = task.forward_pass.model_inputs(batch, training=split == "train").context
        horizon = task.data.horizon
        of_window = torch.cat([batch["readings"], context.of_window], 1).flatten(1)[:, None].expand(-1, horizon, -1)
        ahead = torch.arange(horizon)[:, None].expand(len(of_window), -1, -1)
        hour = batch["time"][:, -horizon:] // 3_600_000 % 24
        rows = torch.cat([of_window, context.references.flatten(2).mT, context.of_step[:, :, 0], ahead, hour], 2)
        scored = batch["scored"][:, :, 0, 0]
        return rows[scored].numpy(), batch["truth"][:, :, 0, 0][scored].numpy()

    train, val = (lightgbm.Dataset(*table(split)) for split in ("train", "val"))
    settings = {"objective": "l1", "verbose": -1}
    model = lightgbm.train(settings, train, 1000, [val], callbacks=[lightgbm.early_stopping(50, verbose=False)])
    rows, truth = table("test")
    print(f"LightGBM, {model.best_iteration} trees: test MAE {np.abs(model.predict(rows) - truth).mean():.1f}")


def los_loop() -> None:
    folder = real_data("traffic/los_loop")
    files = "--data.path", folder / "los_speed.h5", "--data.graph", folder / "adj_mx.pkl"
    for name, flags in LOS_LOOP.items():
        run(
            name,
            *files,
            "--data.protocol",
            "published",
            "--model.name",
            name,
            *flags.split(),
            "--loss.name",
            "mse",
            "--loss.units",
            "scaled",
            "--eval.every",
            0,
        )


def growth() -> None:
    """One epoch on synthetic noise."""
    with tempfile.TemporaryDirectory() as folder:
        for steps, sensors in ((2000, 100), (2000, 1000), (20_000, 100)):
            np.save(path := Path(folder, "noise.npy"), np.random.default_rng(0).uniform(50, 150, (steps, sensors)))
            flags = "--duration 1ep --eval.every 0 --data.protocol published"
            run(f"{steps} steps x {sensors} sensors", "--data.path", path, *flags.split())


def largest() -> None:
    """A year of 8,600 synthetic sensors at 15 minutes, which is LargeST's size."""
    with tempfile.TemporaryDirectory() as folder:
        values = np.lib.format.open_memmap(path := Path(folder, "year.npy"), "w+", np.float32, (365 * 96, 8600))
        random = np.random.default_rng(0)
        usual = (1.2 - np.cos(np.arange(96) / 96 * 2 * np.pi))[:, None] * random.uniform(50, 300, 8600)
        for day in np.split(values, 365):
            day[:] = usual * random.uniform(0.9, 1.1, usual.shape)
        del values, day
        flags = "--data.interval 15m --data.start 2019-01-01 --duration 20 --eval.every 0 --eval.max-examples 50"
        run("LargeST's size", "--data.path", path, *flags.split(), "--data.split", 95, 4, 1)


def csv_memory() -> None:
    """The peak memory of reading 300 MB of synthetic counts, above that of a process that has only imported."""
    import pandas as pd
    import pyarrow.csv

    program = (
        "import psutil, sys, time\n"
        "from accel_trainer.tasks.traffic.config import SeriesConfig\n"
        "from accel_trainer.tasks.traffic.data.loading import load_series\n"
        "before, start = psutil.Process().memory_info().rss, time.time()\n"
        "load_series(sys.argv[1], SeriesConfig())\n"
        "peak = next(line for line in open('/proc/self/status') if line.startswith('VmHWM')).split()[1]\n"
        "print(int(peak) * 1024 - before, time.time() - start)"
    )
    for shape, steps, sensors in (("wide", 105_000, 730), ("long", 105_000, 92)):
        times = pd.date_range("2023-01-01", periods=steps, freq="5min").strftime("%Y-%m-%d %H:%M:%S")
        values = np.random.default_rng(0).integers(1, 900, (steps, sensors), np.int16)
        ids = [f"S{number:05d}" for number in range(sensors)]
        columns = {"time": times, **dict(zip(ids, values.T, strict=True))}
        if shape == "long":
            columns = {"time": times.repeat(sensors), "sensor": ids * steps, "flow": values.ravel()}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "counts.csv")
            with path.open("wb") as file:
                file.write(",".join(columns).encode() + b"\n")
                pyarrow.csv.write_csv(
                    pyarrow.table(columns), file, pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
                )
            used, seconds = map(float, subprocess.check_output([sys.executable, "-c", program, path]).split())
            size = path.stat().st_size
        print(f"{shape}, {size / 1e6:.0f} MB: {used / size:.1f} times its size, in {seconds:.0f} s", flush=True)


def main() -> None:
    parts = {
        "pems08": lambda: pems08("traffic_pems08", options.seeds),
        "pems08-seasonal": lambda: pems08("traffic_pems08_seasonal", options.seeds),
        "metro": lambda: over_seeds("Metro", options.seeds, *metro_flags(), "--model.quantiles", 0.1, 0.9),
        "metro-lightgbm": metro_by_lightgbm,
        "los-loop-default": lambda: over_seeds(
            "Los-loop", options.seeds, "--data.path", real_data("traffic/los_loop/los_speed.h5")
        ),
        "largest": largest,
        "csv-memory": csv_memory,
        "los-loop": los_loop,
        "growth": growth,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for name in options.parts:
        parts[name]()


if __name__ == "__main__":
    main()
