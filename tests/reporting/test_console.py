"""What a run shows on the screen."""

import re

import numpy as np
import pytest
from harness import cli, summary, toy

from accel_trainer import figure_text
from accel_trainer.io.display import wrapped
from accel_trainer.reporting.messages import metrics_line
from accel_trainer.reporting.warnings import Warnings

SHORT = "--duration 4 --batch-size 2 --eval.every 2 --out run"


@pytest.mark.parametrize(
    "command",
    ["lm --sample.tokens 20", "detection --model.name pico --data.size 64", "traffic --model.quantiles 0.1 0.9"],
)
def test_a_recipe_fits_100_columns_and_its_report_has_the_data(command, run):
    printed = cli(command, SHORT).stdout
    assert [line for line in printed.splitlines() if len(line) > 100] == []
    assert "<h2>Data report</h2>" in (run / "report.html").read_text()


def test_the_last_sample_is_shown_once(run):
    printed = cli("lm --duration 2 --eval.every 0 --out run").stdout
    assert printed.count(summary(run)["sample"]) == 1


def test_the_ending_has_the_results_beside_the_start(run):
    lines = toy(run, "--eval.at-start").stdout.partition("Finished")[2].splitlines()
    facts = summary(run)
    losses = [facts["initial_metrics"]["val/loss"], facts["metrics"]["val/loss"], facts["metrics"]["test/loss"]]
    assert lines[1].split() == ["results", "val", "before", "val", "test"]
    assert lines[2].split() == ["loss", *(f"{loss:#.4g}" for loss in losses)]


def test_the_ending_and_the_report_name_the_update_of_the_best_weights(run):
    printed = toy(run, "--eval.mode max --eval.every 2").stdout
    best = summary(run)["best_step"]
    assert best < summary(run)["step"]
    assert f"best weights, from update {best}." in printed and "\nresult  test/loss" in printed
    assert f"best weights, from update {best}</h2>" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("metric", "mode", "warns"),
    [
        ("accuracy", "min", True),
        ("val/macro_F1", "min", True),
        ("mAP50-95", "min", True),
        ("roc_auc_score", "min", True),
        ("loss_dice", "min", False),
        ("accuracy", "max", False),
        ("iou_loss", "min", False),
        ("mape", "min", False),
    ],
)
def test_minimising_what_is_usually_maximised_gets_a_warning(run, metric, mode, warns):
    result = toy(run, "--eval.metric", metric, "--eval.mode", mode, "--eval.at-start", ok=False)
    assert ("give --eval.mode max" in result.stdout) == warns
    result.refused("is not one of the task's")  # Which shows that it came as far as a validation.


def test_warnings_are_repeated_at_the_end_and_in_the_report(run):
    flags = "--checkpoint.every 2 --guard.max-bad-updates 1 --guard.loss-limit 50"
    before, _, after = toy(run, flags, faults={"wreck_at": 7, "wreck_by": 1e3}).stdout.partition("Finished")
    warnings = [line.removeprefix("warning: ") for line in before.splitlines() if line.startswith("warning: ")]
    assert any("Rolled back" in warning for warning in warnings)
    for warning in warnings:
        assert warning in after and warning in (run / "report.html").read_text()
        assert (run / "train.log").read_text().count(warning) == 1


def test_warnings_that_differ_only_in_numbers_are_counted(tmp_path):
    stamp = "2026-01-02 03:04:05"
    skips = [f"{stamp} warning: Update {step} skipped (loss {step}.5e+3)." for step in range(1, 1001)]
    others = [
        f"{stamp} warning: Two\n  lines.",
        f"{stamp} Sample:\nwarning: not ours",
        f"{stamp} warning: Two\n  lines.",
    ]
    (tmp_path / "train.log").write_text("\n".join([*skips, *others, ""]))
    expected = ["Update 1 skipped (loss 1.5e+3). (999 more like it)", "Two\n  lines."]
    assert Warnings.from_log(tmp_path / "train.log").lines() == expected


def test_a_long_message_is_broken_between_words():
    text = "short\n  Give --data.value-column for /a/long/path/to/some-file.csv now"
    assert (
        wrapped(text, 22)
        == "short\n  Give\n    --data.value-column\n    for\n    /a/long/path/to/some-file.csv\n    now"
    )
    assert wrapped(text, None) == text


def test_figures_have_four_significant_digits():
    values = [0.59934, 13.7649, 999.96, 12345.6, -0.000012341, 0.0, 1e12, float("nan"), None]
    expected = ["0.5993", "13.76", "1,000", "12,346", "-1.234e-05", "0", "1.000e+12", "nan", "-"]
    assert list(map(figure_text, values)) == expected


def test_each_line_of_many_scores_has_its_update():
    lines = metrics_line("update 7", {f"val/metric_{number}": 999.6 for number in range(9)}, "(best)").splitlines()
    assert len(lines) == 3 and lines[-1].endswith("999.6  (best)")
    assert all(line.startswith("update 7  val/") and len(line) <= 100 for line in lines)


def test_a_forecasts_ending_is_short_and_explains_a_huge_mape_and_the_uncalibrated_coverage(run):
    readings = np.random.default_rng(0).uniform(50, 60, (400, 2))
    readings[::9] = 0.01
    np.save("flow.npy", readings)
    printed = cli("traffic --data.path flow.npy --model.quantiles 0.1 0.9", SHORT).stdout
    assert re.findall(r"^horizon (\d+)", printed, re.MULTILINE) == ["1", "3", "6", "12"] * 2
    for words in ("because some truths are near zero", "from before calibration"):
        assert words in printed and words in (run / "report.html").read_text()
