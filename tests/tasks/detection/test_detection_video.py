"""Tracking and counting on real video files of synthetic scenes, with a fake detector that goes by colour."""

import itertools
import json
import shutil
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import av
import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accel_trainer import UsageError, parse_arguments
from accel_trainer.tasks.detection.config import DetectionConfig, NmsConfig
from accel_trainer.tasks.detection.data.boxes import ScoredBoxes
from accel_trainer.tasks.detection.data.samples import Resizing
from accel_trainer.tasks.detection.models.dense_head import DenseArchitecture
from accel_trainer.tasks.detection.models.model_info import ModelInfo
from accel_trainer.tasks.detection.scoring.detections import Detection, Detections
from accel_trainer.tasks.detection.serving.camera_clock import CameraClock
from accel_trainer.tasks.detection.serving.crossings import Line, LineWatcher
from accel_trainer.tasks.detection.serving.predict import PredictArguments, predict
from accel_trainer.tasks.detection.serving.tracking import Tracker
from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.data.loading import load_series

CLASSES = ["car", "bike", "truck"]
CAR, BIKE = 0, 1
WIDTH, HEIGHT, FPS = 160, 96, 10
GATE = "--line gate=80,0,80,96"


class ByColour(DenseArchitecture):
    """Red is a car and green a bike. As DETR does, it calls each car a truck too, and now and then more so."""

    def build(self, weights_follow):
        return torch.nn.Linear(1, 1)

    def forward(self, model, images):
        return images

    def pick(self, outputs, limits):
        return [self._boxes(image.numpy()) for image in outputs]

    def _boxes(self, image):
        rows = []
        for label in (CAR, BIKE):
            _, _, stats, _ = cv2.connectedComponentsWithStats((image[label] > 0.7).astype(np.uint8))
            for x, y, w, h, area in stats[1:].tolist():
                if area > 20:
                    rows.append([x, y, x + w, y + h, 0.8, label])
                    rows += [[x, y, x + w, y + h, 0.9 if x % 7 == 0 else 0.7, 2]] * (label == CAR)
        rows = torch.tensor(sorted(rows, key=lambda row: -row[4])).reshape(-1, 6)
        return ScoredBoxes(rows[:, :4], rows[:, 4], rows[:, 5].long())


def run(command):
    arguments = parse_arguments(PredictArguments, f"--to out {command}".split(), "predict")
    architecture = ByColour(DetectionConfig(), CLASSES)
    finder = arguments.finder(architecture.build(False), architecture, Resizing(WIDTH), NmsConfig(min_score=0.5))
    predict(arguments, finder, ModelInfo({name: label for label, name in enumerate(CLASSES)}, WIDTH))


def through(*points, speed=4):
    """The places, frame by frame, of an object that goes from point to point."""
    legs = itertools.pairwise(points)
    return [tuple(each) for a, b in legs for each in np.linspace(a, b, int(np.hypot(*np.subtract(a, b)) / speed))]


def frames_of(*objects, length=None):
    """Each object is its class, its first frame, and its places, of which None is hidden."""
    frames = np.full((length or max(first + len(places) for _, first, places in objects), HEIGHT, WIDTH, 3), 60, "u1")
    for label, first, places in objects:
        for frame, place in zip(frames[first:], places, strict=False):
            if place is not None:
                x, y = map(round, place)
                frame[max(0, y - 6) : y + 6, max(0, x - 9) : max(0, x + 9), label] = 255
    return frames


def save(path, frames, codec="libx264", rotation=0, first=0, **options):
    Path(path).parent.mkdir(exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, FPS, {"crf": "12", "g": "10"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuvj444p" if codec == "mjpeg" else "yuv444p" if frames.shape[1] % 2 else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for number, pixels in enumerate(frames, first):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def table():
    return pd.read_csv("out/counts.csv", index_col="time", parse_dates=True)


def totals():
    return {column: total for column, total in table().sum().items() if total}


RIGHT = through((-10, 30), (170, 30))
LEFT = through((170, 60), (-10, 60))
SCENES = {
    "two that meet": (
        [(CAR, 0, through((0, 10), (160, 86))), (BIKE, 0, through((160, 10), (0, 86)))],
        {"gate/rightward/car": 1, "gate/leftward/bike": 1},
    ),
    "hidden at the line": ([(CAR, 0, [None if 60 < x < 100 else (x, y) for x, y in RIGHT])], {"gate/rightward/car": 1}),
    "lingering": (
        [(CAR, 0, [*RIGHT[:22], *[(80 + 5 * np.sin(n), 30) for n in range(30)], *RIGHT[23:]])],
        {"gate/rightward/car": 1},
    ),
    "turning after it": (
        [(BIKE, 0, through((0, 30), (120, 30), (120, 50), (0, 50)))],
        {"gate/rightward/bike": 1, "gate/leftward/bike": 1},
    ),
    "turning on it": ([(CAR, 0, through((0, 30), (84, 30), (84, 50), (0, 50)))], {}),
    "parked on it": ([(CAR, 0, [(80 + (-1) ** n, 30) for n in range(21)])], {}),
    "a queue": ([(CAR, 8 * n, RIGHT) for n in range(4)], {"gate/rightward/car": 4}),
}


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("scene", SCENES)
def test_counts_are_exact(scene, every):
    objects, expected = SCENES[scene]
    save("clip.mp4", frames_of(*objects))
    run(f"clip.mp4 {GATE} --every {every}")
    assert totals() == expected
    assert len(set(np.loadtxt("out/clip.txt", delimiter=",")[:, 1])) == len(objects)


def test_an_object_that_slides_behind_a_wide_pillar_keeps_its_track():
    frames = frames_of((CAR, 0, RIGHT))
    frames[:, :, 45:120] = 30
    save("clip.mp4", frames)
    run(f"clip.mp4 {GATE}")
    assert totals() == {"gate/rightward/car": 1}


def test_one_box_around_two_objects_begins_no_track():
    tracker = Tracker(min_score=0.3, fps=FPS)
    boxes = [
        Detection([0, 0, 70, 30], 0.9, CAR),
        Detection([40, 0, 70, 30], 0.9, CAR),
        Detection([0, 0, 110, 30], 0.6, CAR),
    ]
    assert [each.detection for each in tracker.follow(Detections.of(boxes))] == boxes[:2]


@given(st.lists(st.tuples(st.integers(-40, 40), st.integers(-40, 40)), max_size=12), st.floats(0, 6.28), st.booleans())
def test_the_crossings_of_any_path_add_up_to_where_it_ends(path, angle, comes_back):
    x, y = round(500 * np.cos(angle)), round(500 * np.sin(angle))
    line = Line.parse(f"a={-x},{-y},{x},{y}")
    first, last = (-y / 5, x / 5), (-y / 5, x / 5) if comes_back else (y / 5, -x / 5)
    watcher = LineWatcher([line])
    ways = []
    for seconds, (left, top) in enumerate([first, *path, last]):
        ways += [each.direction for each in watcher.watch([(1, Detection([left, top, 8, 6], 1, 0))], seconds)]
    assert not watcher.end_tracks()
    assert all(one != following for one, following in itertools.pairwise(ways))
    assert len(ways) % 2 != comes_back
    if not comes_back:
        assert ways[0] == (
            ("rightward" if y > 0 else "leftward") if line.is_steep else "upward" if x > 0 else "downward"
        )


def test_the_files_that_are_written():
    frames = frames_of((CAR, 0, RIGHT), (BIKE, 30, LEFT), length=100)
    save("clip.mp4", frames)
    run(f"clip.mp4 {GATE} --line short=120,45,120,0 --start 2026-06-01T08:00:01 --count-every 2s --classes Car,bike")
    counts = table()
    assert list(counts.index) == list(pd.date_range("2026-06-01 08:00", periods=6, freq="2s"))
    assert len(counts.columns) == 8 and counts.notna().all().all()
    assert {key: count for key, count in counts.stack().items() if count} == {
        (counts.index[1], "gate/rightward/car"): 1,
        (counts.index[2], "short/rightward/car"): 1,
        (counts.index[3], "gate/leftward/bike"): 1,
    }

    tracks = pd.read_csv("out/clip.txt", header=None, index_col=[0, 1])
    assert tracks.shape[1] == 8
    np.testing.assert_allclose(tracks.loc[21, 1][:4], [round(RIGHT[20][0]) - 8, 25, 18, 12], atol=1)
    rows = json.loads(Path("out/predictions.json").read_text())
    assert [(row["frame"] + 1, row["track_id"]) for row in rows] == list(tracks.index)

    written = cv2.VideoCapture("out/clip.mp4")
    assert int(written.get(cv2.CAP_PROP_FOURCC)).to_bytes(4, "little") in (b"h264", b"avc1")
    assert (written.get(cv2.CAP_PROP_FRAME_COUNT), written.get(cv2.CAP_PROP_FPS)) == (100, FPS)
    blue, green, red = written.read()[1][80, 80]
    assert min(red, green) > 150 > blue  # The line.


def test_classes_and_suppression_across_them():
    save("clip.mp4", frames_of((CAR, 0, [(50, 30)]), (BIKE, 0, [(90, 60)])))
    for flags, expected in {
        "": CLASSES,
        "--suppress-across-classes": ["car", "bike"],
        "--classes truck bike": ["bike", "truck"],
    }.items():
        run(f"clip.mp4 {flags}")
        assert Counter(row["category"] for row in json.loads(Path("out/predictions.json").read_text())) == Counter(
            expected
        )


@pytest.mark.parametrize("names", [("9", "10"), ("20260601_235958", "2026-06-02T00-00-00")])
def test_an_object_that_crosses_between_two_files_counts_once(names):
    frames = frames_of((CAR, 0, RIGHT[2:]))
    save(f"camera/{names[0]}.mp4", frames[:20])
    save(f"camera/{names[1]}.mkv", frames[20:], first=20)  # Its timestamps run on.
    run(f"camera {GATE} --count-every 1s" + " --start 2026-06-01T23:59:58" * (names[0] == "9"))
    assert totals() == {"gate/rightward/car": 1}
    assert list(table().index) == list(pd.date_range("2026-06-01 23:59:58", periods=5, freq="s"))


def test_the_traffic_recipe_reads_zeros_as_zeros_and_time_without_video_as_gaps(caplog):
    frames = frames_of(*[(CAR, 8 * n, RIGHT) for n in range(4)], length=120)
    save("camera/20260601_080000.mp4", frames)
    save("camera/20260601_080020.mp4", frames[:65])
    run("camera --line speed=80,0,80,96 --line status=40,0,40,96 --count-every 2s")
    assert "08:00:26: 25%" in caplog.text
    series = load_series("out/counts.csv", SeriesConfig())
    assert series.sensors == list(table().columns)
    np.testing.assert_array_equal(series.values[:, :, 0], table()[:-1].reindex(table().asfreq("2s").index))
    assert np.isnan(series.values[:, 0, 0]).sum() == 5 and np.nansum(series.values) == 16

    table().to_csv("out/counts.csv", date_format="%m/%d/%Y %H:%M:%S")  # As a spreadsheet saves it.
    with pytest.raises(UsageError, match="too little video"):
        load_series("out/counts.csv", SeriesConfig())


def test_a_day_with_only_partial_rows_is_a_gap():
    save("clip.mp4", frames_of((CAR, 0, RIGHT), length=60))
    run(f"clip.mp4 {GATE} --count-every 2s --start 2026-06-01T08:00 --to days/a")
    save("short.mp4", frames_of((CAR, 0, RIGHT), length=5))
    run(f"short.mp4 {GATE} --count-every 2s --start 2026-06-01T08:00:06 --to days/b")
    series = load_series("days/*/counts.csv", SeriesConfig(same_site="yes"))
    np.testing.assert_array_equal(series.values[:, 0, 0], [0, 1, 0, np.nan])


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})])
def test_a_file_that_is_cut_off_keeps_what_was_counted(name, options):
    frames = frames_of((CAR, 0, RIGHT), (BIKE, 100, LEFT))
    frames[:, -8:, :, 2] = np.random.default_rng(0).integers(0, 255, (len(frames), 8, WIDTH))  # Frames of one weight.
    save(name, frames, "mjpeg" if name == "a.avi" else "libx264", **options)
    run(f"{name} {GATE}")
    assert totals() == {"gate/rightward/car": 1, "gate/leftward/bike": 1}
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size // 2])
    with pytest.raises(UsageError, match=r"cut off.* at 0:00:0[67]\.\d of 0:00:14\.5"):
        run(f"{name} {GATE}")
    assert totals() == {"gate/rightward/car": 1}


def test_counting_goes_on_after_damage_within_a_file():
    save("a.mp4", frames_of((CAR, 0, RIGHT), (BIKE, 100, LEFT)))
    with av.open("a.mp4") as container:
        packets = [(packet.pos, packet.size) for packet in container.demux()][60:70]
    with Path("a.mp4").open("r+b") as file:
        for position, size in packets:
            file.seek(position)
            file.write(b"\xff" * size)
    with pytest.raises(UsageError, match=r"damaged at 0:00:0[56]"):
        run(f"a.mp4 {GATE} --count-every 1s")
    assert table()["gate/leftward/bike"].idxmax().second == 12 and sum(totals().values()) == 2


@pytest.mark.parametrize(("names", "count"), [("1 2 3", 1), ("20260601_0800 20260601_0805 20260601_0810", 2)])
def test_after_an_unreadable_file_only_names_can_tell_the_time(names, count):
    for name in names.split():
        save(f"camera/{name}.mp4", frames_of((CAR, 0, RIGHT)))
    Path(f"camera/{names.split()[1]}.mp4").write_bytes(b"")
    with pytest.raises(UsageError, match="not a video"):
        run(f"camera {GATE}")
    assert totals() == {"gate/rightward/car": count}


def test_a_video_that_is_stored_on_its_side_or_has_odd_sides():
    frames = frames_of((CAR, 0, RIGHT))
    save("phone.mp4", np.rot90(frames, -1, (1, 2)), rotation=90)
    assert cv2.VideoCapture("phone.mp4").read()[1].shape == frames[0].shape
    save("odd.mp4", frames[:, :-1, :-1])
    for name in ("phone", "odd"):
        run(f"{name}.mp4 {GATE}")
        assert totals() == {"gate/rightward/car": 1}
        shutil.rmtree("out")


def test_objects_that_move_too_far_between_frames_fail_the_count():
    save("clip.mp4", frames_of(*[(CAR, 0, [(20 + 60 * (n % 3), 10 + 37 * (n // 3 % 3)) for n in range(30)])]))
    with pytest.raises(UsageError, match="counts are too low"):
        run(f"clip.mp4 {GATE}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--line 0,0,9,9", "a name"),
        ("--line =SUM=0,0,9,9", "a name"),
        ("--line a=0.5,0,0.5,1", "fractions"),
        ("--line a=640,0,640,480", "160x96"),
        (f"{GATE} {GATE}", "one name"),
        (f"{GATE} --count-every 15", "its unit"),
        (f"{GATE} --start noon", "date and time"),
        ("--count-every 1h", "needs a line"),
        ("--every 0", "at least 1"),
        ("--classes bus", "car, bike, truck"),
    ],
)
def test_wrong_flags_are_refused_before_anything_is_written(flags, cause):
    save("clip.mp4", frames_of((CAR, 0, RIGHT[:2])))
    with pytest.raises(UsageError, match=cause):
        run(f"clip.mp4 {flags}")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("north_20260601_0800 south_20260601_0800", "one camera"),
        ("20260601_0800 b", "their order"),
        ("20260601_0001 20260601_0002", "no clear time"),
        ("2026-06-01 2026-06-02", "no clear time"),
    ],
)
def test_files_that_make_no_series_are_refused(names, cause):
    for name in names.split():
        save(f"camera/{name}.mp4", frames_of((CAR, 0, RIGHT)))
    with pytest.raises(UsageError, match=cause):
        run(f"camera {GATE}")


def test_other_peoples_counts_are_not_overwritten():
    save("clip.mp4", frames_of((CAR, 0, RIGHT)))
    Path("out").mkdir()
    Path("out/counts.csv").write_text("by hand")
    with pytest.raises(UsageError, match="overwrite"):
        run(f"clip.mp4 {GATE}")
    assert Path("out/counts.csv").read_text() == "by hand"


def test_earlier_counts_are_replaced_only_by_a_finished_count_of_the_same_videos(monkeypatch):
    for name in ("clip.mp4", "other.mp4"):
        save(name, frames_of((CAR, 0, RIGHT)))
    run(f"clip.mp4 {GATE} --start 2026-06-01")
    for command in (f"other.mp4 {GATE} --start 2026-06-01", f"clip.mp4 {GATE} --start 2026-06-02"):
        with pytest.raises(UsageError, match="counts"):
            run(command)
    monkeypatch.setattr(ByColour, "pick", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        run(f"clip.mp4 {GATE} --start 2026-06-01")
    assert totals() == {"gate/rightward/car": 1} and Path("out/counts.unfinished").exists()


@pytest.mark.parametrize(
    "name",
    [
        "2026-06-04/001/dav/08/08.15.00-08.30.00[R]",
        "20260604/08/15",
        "ch01_20260604081500",
        "2026-06-04 at 08.15.00 AM",
    ],
)
def test_the_times_in_recorders_names(name):
    assert CameraClock({}, [f"{name}.mp4"], None).start == pd.Timestamp("2026-06-04 08:15")


def test_a_playlist_under_a_videos_name_opens_no_other_file():
    save("private.mp4", frames_of((CAR, 0, RIGHT)))
    Path("clip.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(UsageError, match="not a video"):
        run("clip.mp4")
