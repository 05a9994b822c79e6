"""A day ahead on each of Münster's cycle counters: our defaults against LightGBM and Chronos-2, on the same windows.

python benchmarks/traffic_sites.py [--seeds 1] [--windows 48] [OUR FLAGS]

It needs `pip install lightgbm`. Chronos-2 gets four weeks of history, through its own pipeline, on some of the windows.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import real_data, run_recipe

DAY = 96
FLAGS = ["--data.horizon", str(DAY), "--data.holidays", "DE-NW"]
NIGHT = (22, 6)  # From and until that hour.


def read(path: Path) -> tuple[Any, dict[str, Any]]:
    """The series, and each split's origins."""
    from accel_trainer import parse
    from accel_trainer.tasks.traffic.config import TrafficConfig
    from accel_trainer.tasks.traffic.task import TrafficTask

    task = TrafficTask(parse(TrafficConfig, ["--data.path", str(path), *FLAGS]))
    return task.series, {split: np.array(starts) + task.data.input_length for split, starts in task.splits.items()}


def truths(series: Any, origins: Any) -> Any:
    """(windows, horizon, sensors)"""
    return series.values[origins[:, None] + np.arange(DAY), :, 0]


def by_lightgbm(series: Any, origins: dict[str, Any], split: str) -> Any:
    """200 trees with an L1 loss, on the calendar, the sensor, a day and a week before, and two recent means."""
    import holidays
    import lightgbm

    values = pd.DataFrame(series.values[:, :, 0])
    times = pd.to_datetime(series.clock, unit="ms")
    is_holiday = times.normalize().isin(
        pd.to_datetime(list(holidays.country_holidays("DE", "NW", times.year.unique())))
    )
    of_weeks = pd.concat([values.shift(7 * DAY * weeks) for weeks in range(1, 9)]).groupby(level=0).mean()
    by_step = [values.shift(DAY), values.shift(7 * DAY), of_weeks]
    last_day = values.rolling(DAY, min_periods=1).mean().shift(1).to_numpy()

    def rows(own: Any) -> Any:
        steps = own[:, None] + np.arange(DAY)
        calendar = [times.hour * 60 + times.minute, times.day_of_week, is_holiday]
        columns = [np.asarray(each)[steps][..., None] for each in calendar] + [np.arange(values.shape[1])]
        columns += [each.to_numpy()[steps] for each in by_step] + [last_day[own][:, None]]
        return np.stack(np.broadcast_arrays(*columns), -1).reshape(-1, len(columns))

    trained = origins["train"][::7]
    targets = truths(series, trained).ravel()
    known = ~np.isnan(targets)
    model = lightgbm.train(
        {"objective": "l1", "verbose": -1}, lightgbm.Dataset(rows(trained)[known], targets[known]), 200
    )
    return model.predict(rows(origins[split])).reshape(len(origins[split]), DAY, -1)


def by_chronos(series: Any, origins: Any) -> Any:
    import chronos

    pipeline = chronos.Chronos2Pipeline.from_pretrained("amazon/chronos-2")
    histories = [sensor for origin in origins for sensor in series.values[origin - 28 * DAY : origin, :, 0].T.copy()]
    _, medians = pipeline.predict_quantiles(histories, DAY, [0.5], batch_size=12)
    return np.concatenate(medians).reshape(len(origins), -1, DAY).transpose(0, 2, 1)


def mae(forecast: Any, truth: Any) -> float:
    return float(np.nanmean(np.abs(forecast - truth)))


def coverages(run: Path) -> list[float]:
    """Of the 80% interval, for each sensor by day and by night."""
    rows = pd.read_parquet(run / "predictions/test.parquet").dropna()
    is_night = (rows["time"].dt.hour >= NIGHT[0]) | (rows["time"].dt.hour < NIGHT[1])
    is_covered = rows["truth"].between(rows["q0.1"], rows["q0.9"])
    return is_covered.groupby([rows["sensor"], is_night], observed=True).mean().round(3).tolist()


def compare(site: Path, seeds: int, windows: int, flags: list[str]) -> None:
    series, origins = read(site)
    truth = truths(series, origins["test"])
    some = np.linspace(0, len(truth) - 1, windows).astype(int)
    trees = by_lightgbm(series, origins, "test")
    pretrained = mae(by_chronos(series, origins["test"][some]), truth[some])

    def on_all_and_some(forecast: Any) -> str:
        return f"{mae(forecast, truth):.3f}, and on {windows} windows {mae(forecast[some], truth[some]):.3f}"

    print(f"{site.name}: LightGBM {on_all_and_some(trees)}; Chronos-2 on those {pretrained:.3f}")
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder)
            summary = run_recipe(
                "traffic", run, "--data.path", site, *FLAGS, "--model.quantiles", 0.1, 0.9, "--seed", seed, *flags
            )
            bias = summary["metrics"]["test/bias_of_mean"]
            ours = np.load(run / "predictions/test_pred.npy")
            print(f"  ours {on_all_and_some(ours)}; bias of the mean {bias:+.1%}")
            print(f"  coverage by day and night {coverages(run)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--windows", type=int, default=48)
    asked, our_flags = parser.parse_known_args()
    for folder in sorted(real_data("traffic/muenster").iterdir()):
        compare(folder, asked.seeds, asked.windows, our_flags)
