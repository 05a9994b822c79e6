"""What the release stored still opens, and its commands still give its results.

The tolerance is for other processors and versions of torch. benchmarks/same_results.py compares every bit.
"""

import json
import os
import re
import shutil
import signal
from functools import partial
from pathlib import Path

import pinned
import pytest
from harness import cli, in_a_process, snapshot, summary
from pinned import CASES, MIRRORED, RELEASES, STOP_AFTER, STOPPED, STORED, SWEEP, VERSION_1

pytestmark = pytest.mark.skipif(not Path(pinned.HERE).exists(), reason="the stored runs name their data through /proc")

GOLDEN = json.loads((VERSION_1 / "golden.json").read_text())
LATEST = RELEASES[-1]


def fixtures(*patterns):
    found = [release / pattern.format(name) for release in RELEASES for pattern in patterns for name in STORED]
    return [pytest.param(path, id=f"{path.parent.name}/{path.name}") for path in found if path.exists()]


def close_to(expected):
    return pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.fixture(autouse=True)
def _inputs(tmp_path):
    pinned.copy_inputs(tmp_path)


def stored_run(fixture):
    (run,) = Path(shutil.copytree(fixture / "runs", "runs")).iterdir()
    return run


def expected_of(fixture):
    return json.loads((fixture / "expected.json").read_text())


def assert_ends_as_it_did(run, fixture):
    assert (summary(run)["status"], summary(run)["resumed_from"]) == ("finished", STOP_AFTER)
    assert "Changed since the checkpoint" not in (run / "train.log").read_text()
    if fixture.parent == VERSION_1:
        assert_golden(run, fixture.name)
    else:
        losses = expected_of(LATEST / f"{fixture.name}-finished")["losses"]
        assert pinned.losses(run) == {curve: close_to(values) for curve, values in losses.items()}


def as_released(metrics):
    added_since = {"wape", "threshold", "precision", "recall", "f1", "bias", "bias_of_mean"}
    return {name: value for name, value in metrics.items() if name.split("/")[1] not in added_since}


def assert_golden(run, name):
    for curve, values in pinned.losses(run).items():
        assert values == close_to(GOLDEN[name]["losses"][curve]), curve
    assert as_released(summary(run)["metrics"]) == close_to(GOLDEN[name]["metrics"])


@pytest.mark.parametrize("name", CASES)
def test_a_fresh_run_follows_the_golden_curve(name):
    """With the release's protocol and way of splitting, which are no longer the defaults."""
    case = CASES[name]
    if case.flags.startswith("traffic"):
        case = case._replace(flags=f"{case.flags} --data.protocol published")
    else:
        case = case._replace(flags=f"{case.flags} --data.split-by {'count' if name == 'detection' else 'position'}")
    assert_golden(pinned.train(case), name)


@pytest.mark.parametrize("name", pinned.TODAY)
def test_a_run_with_todays_defaults_follows_its_golden_curve(name):
    golden = json.loads((pinned.FIXTURES / "golden.json").read_text())[name]
    run = pinned.train(pinned.TODAY[name])
    assert pinned.losses(run) == {curve: close_to(values) for curve, values in golden["losses"].items()}
    assert {metric: summary(run)["metrics"][metric] for metric in golden["metrics"]} == close_to(golden["metrics"])


@pytest.mark.parametrize("fixture", fixtures("{}"))
def test_the_same_command_finds_and_resumes_a_stopped_run(fixture):
    run = stored_run(fixture)
    assert pinned.train(STORED[fixture.name]) == run
    assert_ends_as_it_did(run, fixture)
    assert json.loads((run / "last/manifest.json").read_text())["format_version"] == 2


def test_a_checkpoint_in_parts_resumes_on_one_process():
    run = stored_run(VERSION_1 / "fsdp")
    assert pinned.train(STOPPED["fsdp"]._replace(processes=1)) == run
    assert_golden(run, "fsdp")


@pytest.mark.parametrize("fixture", fixtures("{}-finished"))
def test_the_same_command_leaves_a_finished_run_as_it_is(fixture):
    run = stored_run(fixture)
    before = snapshot(run)
    assert pinned.train(STORED[fixture.name.removesuffix("-finished")]._replace(processes=1)) == run
    assert before.items() <= snapshot(run).items()


def die_at_rename(number):
    left = [number]

    def counting(rename):
        def renaming(*arguments, **options):
            left[0] -= "runs" in str(arguments[1])
            if not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)
            return rename(*arguments, **options)

        return renaming

    os.rename, os.replace = counting(os.rename), counting(os.replace)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_kill_at_any_write_of_the_first_resume_loses_nothing(release):
    run = stored_run(release / "traffic")
    recipe, _, flags = STORED["traffic"].flags.partition(" ")
    kills = 0
    while cli(recipe, pinned.SHARED, flags, before=partial(die_at_rename, kills + 1), ok=False).codes != [0]:
        kills += 1
        assert kills < 30
    assert kills > 3 and "DAMAGED" not in cli("verify", run).stdout
    expected = GOLDEN["traffic"] if release == VERSION_1 else expected_of(LATEST / "traffic-finished")
    assert pinned.losses(run) == {curve: close_to(values) for curve, values in expected["losses"].items()}


@pytest.mark.parametrize("name", ["mirror", "mirror-finished"])
def test_an_empty_machine_takes_a_run_from_its_mirror(name):
    shutil.copytree(LATEST / name / "mirror", "mirror")
    assert_ends_as_it_did(pinned.train(MIRRORED), LATEST / "mirror")
    assert summary(Path("mirror"))["status"] == "finished"


@pytest.mark.parametrize("name", ["sweep", "sweep-finished"])
def test_a_sweep_goes_on_to_the_same_scores(name):
    sweep = stored_run(LATEST / name)
    cli(SWEEP)
    (finished,) = (LATEST / "sweep-finished/runs").iterdir()
    trials = [path.parent.name for path in finished.glob("*/summary.json")]
    assert len(trials) == 2 and list(Path("runs").iterdir()) == [sweep]
    for trial in trials:
        assert summary(sweep / trial)["resumed_from"] == summary(finished / trial)["resumed_from"]
        now, then = (as_released(summary(folder / trial)["metrics"]) for folder in (sweep, finished))
        assert now == close_to(then)


@pytest.mark.parametrize(("name", "out"), [("fit", None), ("fit-with-out", "runs/line")])
def test_fit_resumes_its_stopped_run(name, out):
    run = stored_run(LATEST / name)
    in_a_process(pinned.fit_a_line, out)
    assert_ends_as_it_did(run, LATEST / name)


def test_fit_on_other_data_does_not_take_a_stored_run():
    run = stored_run(LATEST / "fit")
    in_a_process(pinned.fit_a_line, None, False, -2.0)
    assert summary(run)["step"] == STOP_AFTER and json.loads(Path("result.json").read_text())["resumed_from"] is None

    shutil.copytree(LATEST / "fit-with-out-finished/runs/line", "runs/line")
    in_a_process(pinned.fit_a_line, "runs/line")
    assert json.loads(Path("result.json").read_text()) == summary(Path("runs/line")) | {"folder": "runs/line"}
    with pytest.raises(AssertionError, match="val/loss: the best weights gave"):
        in_a_process(pinned.fit_a_line, "runs/line", False, -2.0)


def test_a_newer_format_is_refused_and_left_alone():
    run = stored_run(LATEST / "traffic")
    for manifest in run.rglob("manifest.json"):
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 3}))
    before = snapshot(run)
    cli("traffic", pinned.SHARED, STORED["traffic"].flags.removeprefix("traffic"), ok=False).refused("Upgrade")
    cli("evaluate", run, ok=False).refused("Upgrade")
    assert before.items() <= snapshot(run).items()


def cells(text):
    return [float(cell) if cell.replace(".", "", 1).isdecimal() else cell for cell in re.split("[,\n]", text)]


def assert_same_prediction(actual, expected):
    if isinstance(expected, str):
        assert cells(actual) == [cell if isinstance(cell, str) else close_to(cell) for cell in cells(expected)]
        return
    for row, expected_row in zip(actual, expected, strict=True):
        assert row.pop("bbox") == pytest.approx(expected_row.pop("bbox"), abs=0.02)  # Written with two decimals.
        assert row.pop("score") == pytest.approx(expected_row.pop("score"), rel=1e-3)
        assert row == expected_row


@pytest.mark.parametrize("fixture", fixtures("{}", "{}-finished"))
def test_a_stored_run_is_verified_scored_and_predicts(fixture):
    run = stored_run(fixture)
    case = STORED[fixture.name.removesuffix("-finished")]
    expected = expected_of(fixture)
    assert cli("verify", run).stdout.count("ok ") == len(list(run.rglob("manifest.json")))
    assert as_released(pinned.scores(run)) == close_to(as_released(expected["scores"]))
    assert_same_prediction(pinned.prediction(run, case), expected["prediction"])


@pytest.mark.parametrize("fixture", [each for each in fixtures("{}") if not each.id.endswith("stream")])
def test_a_stored_run_is_reported_exported_and_begins_a_stage(fixture):
    run = stored_run(fixture)
    cli("report", run)
    assert "preempted" in (run / "report.html").read_text()
    cli("export", run, "--to exported")
    assert {"model.onnx", "model.safetensors"} & {path.name for path in Path("exported").iterdir()}
    recipe, _, flags = STORED[fixture.name].flags.partition(" ")
    stage = cli(recipe, pinned.SHARED, flags, "--duration 1 --out stage --init-from", run)
    assert "begins from the weights" in stage.stdout and summary(Path("stage"))["status"] == "finished"
