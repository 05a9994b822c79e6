"""Counting on synthetic videos of a road, with a detector that is trained here on stills of it.

    python detection_counts.py [exact] [cost] [memory] [--keep FOLDER]

Vehicles meet, change lanes, pass behind a pillar at the line, wait on the line, and turn before or after it.
The true counts follow from each vehicle's plan, and not from any of the recipe's code.
"""

import argparse
import cProfile
import itertools
import pstats
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
import pandas as pd
from common import measured, run_recipe
from detection_common import add_parts

from accel_trainer import load

WIDTH, HEIGHT, FPS = 640, 352, 25
LINE = 320
SIZES = {"car": (44, 24), "truck": (76, 32)}
#: Each plan's height in the picture. The vehicle that goes across meets the one that goes through.
LANES = {"through": 70, "across": 20, "waits": 150, "hidden": 200, "turns after": 250, "turns before": 305}
PILLAR = (LINE - 45, 175, LINE + 45, 225)
WAVE_FRAMES = 300
STILLS = 200
SEEDS = range(100, 106)  # Others than those with which the tracking was tuned.


class Vehicle(NamedTuple):
    kind: str
    colour: tuple[int, ...]
    first_frame: int
    places: np.ndarray  # (frames, 2)
    crossings: list[str]


def plan_vehicle(plan: str, first_frame: int, random: np.random.Generator) -> Vehicle:
    lane = LANES[plan]
    start, end = (-40, lane), (WIDTH + 40, lane)
    points = {
        "across": [start, (WIDTH + 40, lane + 90)],
        "waits": [start, (LINE, lane), end],
        "turns after": [start, (LINE + 90, lane), (LINE + 90, lane + 20), (-40, lane + 20)],
        "turns before": [start, (LINE - 60, lane), (LINE - 60, lane + 20), (-40, lane + 20)],
    }.get(plan, [start, end])
    speed = random.uniform(4, 8)
    legs = [np.linspace(a, b, round(np.hypot(*np.subtract(a, b)) / speed)) for a, b in itertools.pairwise(points)]
    if plan == "waits":
        legs.insert(1, points[1] + np.outer(np.sin(np.arange(2 * FPS) / 3), (6, 0)))
    places = np.concatenate(legs)
    ways = ["rightward", "leftward"]
    if random.random() < 0.5:
        places[:, 0] = WIDTH - places[:, 0]
        ways.reverse()
    crossings = {"turns after": ways, "turns before": []}.get(plan, ways[:1])
    colour = tuple(random.integers(120, 255, 3).tolist())
    return Vehicle(str(random.choice(list(SIZES))), colour, first_frame, places, crossings)


def plan_clip(seed: int, waves: int) -> list[Vehicle]:
    random = np.random.default_rng(seed)
    starts = [(plan, wave * WAVE_FRAMES + random.integers(40)) for wave in range(waves) for plan in LANES]
    return [plan_vehicle(plan, start, random) for plan, start in starts]


def draw(vehicles: list[Vehicle], number: int, road: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """A frame, and the YOLO labels of the vehicles that are mostly in sight."""
    frame = road.copy()
    labels = []
    for kind, colour, first_frame, places, _ in vehicles:
        if not 0 <= number - first_frame < len(places):
            continue
        centre, size = places[number - first_frame], np.array(SIZES[kind])
        left, top, right, bottom = np.concatenate([centre - size / 2, centre + size / 2]).round().astype(int).tolist()
        cv2.rectangle(frame, (left, top), (right, bottom), colour, cv2.FILLED)
        cv2.rectangle(frame, (left, top), (right, bottom), (20, 20, 20), 1)
        for x in range(left + 8, right - 6, 8 if kind == "truck" else 22):
            cv2.rectangle(
                frame, (x, top + 4), (x + (2 if kind == "truck" else 7), bottom - 4), (30, 40, 60), cv2.FILLED
            )
        left, right = max(left, 0), min(right, WIDTH)
        if PILLAR[1] < centre[1] < PILLAR[3]:
            left, right = (left, min(right, PILLAR[0])) if centre[0] < LINE else (max(left, PILLAR[2]), right)
        if right - left > size[0] / 3:
            box = np.array([(left + right) / 2, centre[1], right - left, size[1]]) / (2 * (WIDTH, HEIGHT))
            labels.append(" ".join(map(str, [list(SIZES).index(kind), *box])))
    cv2.rectangle(frame, PILLAR[:2], PILLAR[2:], (50, 90, 40), cv2.FILLED)
    return frame, labels


def make_road(seed: int) -> np.ndarray:
    coarse = np.random.default_rng(seed).integers(60, 100, (HEIGHT // 8, WIDTH // 8, 3), np.uint8)
    return cv2.resize(coarse, (WIDTH, HEIGHT))


def train(folder: Path) -> Path:
    stills = folder / "stills"
    stills.mkdir(parents=True, exist_ok=True)
    (stills / "classes.txt").write_text("\n".join(SIZES))
    for number in range(STILLS):
        frame, labels = draw(plan_clip(1000 + number, 1), 20 + number % 120, make_road(number))
        cv2.imwrite(str(stills / f"{number}.png"), frame[..., ::-1])
        (stills / f"{number}.txt").write_text("\n".join(labels))
    run_recipe("detection", folder / "run", "--data.path", stills, "--duration", 400)
    return folder / "run"


def write_clip(file: Path, seed: int, waves: int) -> Counter[str]:
    """Returns the true counts."""
    vehicles = plan_clip(seed, waves)
    road = make_road(seed)
    with av.open(str(file), "w") as container:
        stream = container.add_stream("libx264", FPS, {"preset": "veryfast"}, width=WIDTH, height=HEIGHT)
        for number in range(waves * WAVE_FRAMES):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(draw(vehicles, number, road)[0])))
        container.mux(stream.encode())
    return Counter(f"gate/{way}/{vehicle.kind}" for vehicle in vehicles for way in vehicle.crossings)


def counting_flags(clip: Path, every: int = 1) -> list[str]:
    line = f"gate={LINE},0,{LINE},{HEIGHT}"
    return [str(clip), "--to", str(clip.with_suffix("")), "--line", line, "--every", str(every)]


def exact(run: Path, folder: Path) -> None:
    detector = load(run)
    truths = {folder / f"{seed}.mp4": write_clip(folder / f"{seed}.mp4", seed, waves=2) for seed in SEEDS}
    for every in (1, 2, 4):
        missed = false = 0
        for clip, truth in truths.items():
            detector.run_predict_command(counting_flags(clip, every))
            found = Counter(pd.read_csv(clip.with_suffix("") / "counts.csv", index_col="time").sum().to_dict())
            missed += (truth - found).total()
            false += (found - truth).total()
        crossings = sum(truth.total() for truth in truths.values())
        print(f"--every {every}: {crossings} crossings, {missed} missed and {false} false", flush=True)


def cost(run: Path, folder: Path) -> None:
    """Under the profiler, which slows the tracking's many small calls more than the detector's few large ones."""
    write_clip(folder / "cost.mp4", 0, waves=2)
    detector = load(run)
    with cProfile.Profile() as profile:
        detector.run_predict_command(counting_flags(folder / "cost.mp4"))
    seconds = Counter()
    for (file, _, function), (_, _, _, cumulative, _) in pstats.Stats(profile).stats.items():
        seconds[Path(file).stem, function] = cumulative
    tracking, detecting = seconds["scene", "see"], seconds["detections", "detect"]
    whole = seconds["predict", "predict"]
    print(f"tracking and counting: {tracking / detecting:.3f} of the detector's time", flush=True)
    print(f"the detector: {detecting / whole:.2f} of the whole, at {2 * WAVE_FRAMES / whole:.0f} frames/s", flush=True)


def memory(run: Path, folder: Path) -> None:
    for waves in (2, 20):
        clip = folder / f"long{waves}.mp4"
        write_clip(clip, 0, waves)
        _, _, peak = measured("-m", "accel_trainer", "predict", run, *counting_flags(clip))
        print(f"{waves * WAVE_FRAMES:,} frames: {peak:.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_parts(parser, "exact", "cost", "memory")
    parser.add_argument("--keep", type=Path, help="a folder for the run and the videos")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = options.keep or Path(name)
        run = train(folder)
        for part in options.parts:
            {"exact": exact, "cost": cost, "memory": memory}[part](run, folder)


if __name__ == "__main__":
    main()
