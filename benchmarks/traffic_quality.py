"""The traffic recipe end to end: the PEMS08 presets, every model on Los-loop, and growth with the data's size."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from common import ROOT, real_data, run_recipe

# Reduced sizes, so that each takes under a minute.
LOS_LOOP = {
    "stid": "--duration 300",
    "agcrn": "--duration 150 --batch-size 8 --model.width 16 --optim.name adamw --optim.lr 0.02",
    "stgncde": "--duration 100 --batch-size 4 --model.width 12 --model.node-dim 4 --optim.name adamw --optim.lr 0.01",
    "dcrnn": "--duration 120 --batch-size 4 --model.width 16 --model.layers 1 --model.sampling-decay 5 "
    "--optim.name adamw --optim.lr 0.02",
}


def run(label: str, *flags: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        summary = run_recipe("traffic", Path(folder), *flags)
    scores = " / ".join(f"{summary['metrics'][f'test/{name}']:.2f}" for name in ("mae", "rmse", "mape"))
    print(
        f"{label}: test {scores}, val MAE {summary['metrics']['val/mae']:.2f}, "
        f"last_value RMSE {summary['baselines']['last_value']['rmse']:.2f}; {summary['epochs']:.2f} epochs, "
        f"{summary['train_seconds']:.1f} s training, {summary['wall_seconds']:.1f} s in all, "
        f"{summary['usage']['peak_memory_mib']:.0f} MiB",
        flush=True,
    )
    return summary


def pems08(preset: str) -> None:
    run(
        preset,
        "--config",
        ROOT / f"recipes/configs/{preset}.toml",
        "--data.path",
        real_data("traffic/pems08/PEMS08.npz"),
    )


def los_loop() -> None:
    folder = real_data("traffic/los_loop")
    files = "--data.path", folder / "los_speed.h5", "--data.graph", folder / "adj_mx.pkl"
    for name, flags in LOS_LOOP.items():
        run(
            name,
            *files,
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
            run(f"{steps} steps x {sensors} sensors", "--data.path", path, "--duration", "1ep", "--eval.every", 0)


def main() -> None:
    parts = {
        "pems08": lambda: pems08("traffic_pems08"),
        "pems08-best": lambda: pems08("traffic_pems08_best"),
        "los-loop": los_loop,
        "growth": growth,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
