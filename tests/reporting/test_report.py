"""report.html and loss.png."""

import base64
import json
import logging
import re
import shlex
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from harness import Word, cli, summary, toy
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from toy import Toy, ToyConfig

from accel_trainer import Highlights, train
from accel_trainer.reporting.html.history import History
from accel_trainer.reporting.html.page import write_report

TAGS = "html meta title style h1 h2 p strong b span table tr th td div figure figcaption"
TAGS += " pre details summary img picture source ul li a wbr"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.source = [], [], Path(path).read_text()
        self.feed(self.source)
        assert {tag for tag, _ in self.tags} <= set(TAGS.split()) and "//" not in "".join(
            a.get("href", "") for _, a in self.tags
        )

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    @property
    def charts(self):
        """Each one's SVG, by its title."""
        images = [attributes for tag, attributes in self.tags if tag == "img" and "image/svg" in attributes["src"]]
        return {image["alt"]: base64.b64decode(image["src"].partition(",")[2]).decode() for image in images}


def test_the_report_has_results_curves_marks_and_times(run):
    flags = "--checkpoint.every 2 --guard.max-bad-updates 1 --guard.loss-limit 50"
    toy(run, flags, faults={"signal_at": 3})
    assert "preempted" in Page(run / "report.html").texts
    toy(run, flags, faults={"wreck_at": 7, "wreck_by": 1e3})
    page = Page(run / "report.html")
    assert {"loss", "absolute", "learning rate", "gradient norm", "targets per second", "memory, MiB"} <= set(
        page.charts
    )
    assert f"{summary(run)['metrics']['test/loss']:#.4g}" in page.texts
    for words in (
        "resume at update 3",
        "rollback at update",
        "skip at update 8",
        "computing updates",
        "waiting for data",
    ):
        assert any(text.startswith(words) for text in page.texts), words
    assert np.asarray(Image.open(run / "loss.png")).std() > 10


def test_a_failed_or_killed_run_has_a_report_and_it_can_be_rebuilt(run, reference):
    toy(run, faults={"raise_at": 1}, ok=False)
    toy(reference, faults={"signal_at": 8, "signal": "SIGKILL"}, ok=False)
    for folder, status in ((run, "failed"), (reference, "running")):
        assert status in Page(folder / "report.html").texts and (folder / "loss.png").exists()
        (folder / "report.html").unlink()
        cli("report", folder)
        assert status in Page(folder / "report.html").texts
    cli("report nowhere", ok=False).refused("nowhere", "not a run folder")


def test_several_runs_are_overlaid_with_the_settings_that_differ(run, reference):
    toy(run, "--optim.lr 0.125")
    toy(reference)
    cli("report", run, reference)
    page = Page("comparison.html")
    assert {"optim.lr", "0.125", "0.02"} <= set(page.texts) and "optim.eps" not in page.texts
    keys = re.findall(r'color: (#\w+)">■</b> (\w+)<', page.source.partition("</figcaption>")[0])
    assert [name for _, name in keys] == ["run", "reference"]
    for colour, _ in keys:  # A line for training and another for validation.
        assert page.charts["loss"].count(f"stroke: {colour}; stroke-width: 1.2") == 2


def test_text_stays_text_and_only_the_runs_own_files_are_shown(tmp_path):
    run, nasty = tmp_path / "<i>run", "<script>alert('$(x)')</script>"
    toy(run, "--stage", Word(nasty))
    Path("secret.txt").write_text("not for the page")
    stored, config = summary(run), json.loads((run / "config.json").read_text())
    stored |= {"sample": nasty, "exhibits": ["../secret.txt"], "baselines": {nasty: {"loss": 7.25}}}
    stored["highlights"] |= {"baselines": {"test": "baselines"}, "texts": {"sample": "Sample"}}
    stored["metrics"] |= {f"test/ap/{nasty}": 1.0}
    config["environment"]["command"] = ["/venv/bin/accel-trainer", "lm", "--stage", nasty]
    (run / "summary.json").write_text(json.dumps(stored))
    (run / "config.json").write_text(json.dumps(config))
    cli("report", run)
    page = Page(run / "report.html")
    assert page.texts.count(nasty) == 4 and "7.250" in page.texts and "not for the page" not in page.source
    (command,) = (text.split("\n")[1] for text in page.texts if text.startswith("cd "))
    assert shlex.split(command) == ["accel-trainer", "lm", "--stage", nasty]


def test_a_million_updates_make_a_small_page_that_keeps_its_ends_and_rare_events(run):
    toy(run)
    with (run / "metrics.jsonl").open("w") as file:
        for step in range(1, 10**6 + 1):
            file.write(f'{{"step": {step}, "train/loss": {1 + 1 / step}}}\n')
            if step % 50 == 0 or step == 777_777:
                file.write(f'{{"step": {step}, "event": "{"resume" if step % 50 else "skip"}"}}\n')
        file.write('{"step": 1000000, "val/loss": 0.5}\n{"step": 1000001, "train/lo')
    cli("report", run)
    history = History.read(run)
    assert (run / "report.html").stat().st_size < 100_000 and "resume at update 777777" in Page(
        run / "report.html"
    ).texts
    assert history.curves["val/loss"] == [(10**6, 0.5)] and history.curves["train/loss"][-1][0] > 997_000


@settings(max_examples=15)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=4))
@example([1.7e308, -1.7e308])
@example([1.7e308, 1.7e308])
@example([5e-324, 1.7e308])
@example([5e-324, 1e-323])
@pytest.mark.filterwarnings("error")
def test_any_finite_values_can_be_drawn(tmp_path_factory, values):
    """A report is written in the middle of a run, so no value may make it fail."""
    run = tmp_path_factory.mktemp("run")
    for name in ("summary.json", "config.json"):
        (run / name).write_text("{}")
    with (run / "metrics.jsonl").open("w") as file:
        for step, value in enumerate(values):  # The small charts take turns on the same axes.
            row = {"step": step, "train/loss": value, "train/a": -value, "train/b": abs(value), "train/c": -value}
            print(json.dumps(row), file=file)
    write_report(run)
    assert "stroke: #3b6fb6" in Page(run / "report.html").charts["loss"]


def test_a_mistyped_highlight_is_named(run):
    class Mistyped(Toy):
        highlights = Highlights(texts={"verdikt": "What the model says"})

        def conclude(self, model, metrics, folder):
            return {"verdict": "all is well"}

    train(Mistyped(ToyConfig(out=str(run))))
    assert "highlights name verdikt" in (run / "train.log").read_text()


def test_a_task_says_which_of_its_conclusions_the_report_shows(run):
    class Concluding(Toy):
        highlights = Highlights(baselines={"test": "rivals"}, texts={"verdict": "What the model says"})

        def conclude(self, model, metrics, folder):
            return {"rivals": {"guessing": {"loss": 7.25}}, "verdict": "all is well", "sample": "not shown"}

    train(Concluding(ToyConfig(out=str(run))))
    texts = Page(run / "report.html").texts
    assert {"guessing", "7.250", "What the model says", "all is well"} <= set(texts) and "not shown" not in texts


def test_results_come_first_and_the_machine_last(run):
    class Showing(Toy):
        highlights = Highlights(breakdown="animal")

        def exhibits(self, model, moment):
            if moment == "start":
                logging.getLogger("accel_trainer").warning("A <b>column</b> is not used.")
                return {"data_report.txt": b"row\n" * 1000, "first_batch.txt": "a batch"}
            return {"sample.txt": "a sample"}

        def conclude(self, model, metrics, folder):
            return {"metrics": metrics | {"test/ap/cat": 0.123456, "test/ap/a/b": 0.5, "test/f1/cat": 12345.6}}

    train(Showing(ToyConfig(out=str(run))))
    page = Page(run / "report.html")
    headings = re.findall(r"<h2.*?>(.*?)</h2>", page.source)
    assert headings[:8] == [
        f"Results of the best weights, from update {summary(run)['best_step']}",
        *("Results by animal", "Sample", "First batch", "Data report", "Warnings"),
        *("By update", "Speed and memory"),
    ]
    cells = [text for text in page.texts if text]
    start = cells.index("Results by animal") + 1
    assert cells[start : start + 9] == ["test", "ap", "f1", "cat", "0.1235", "12,346", "a/b", "0.5000", "-"]
    assert page.source.index("0.1235") < page.source.index("<details>")
    assert "A <b>column</b> is not used." in cells and "940 more lines" in page.source
    assert page.source.index("Speed and memory") < page.source.index("targets per second")


def test_each_of_many_runs_has_its_own_colour_and_training_is_dashed(run):
    toy(run)
    copies = [shutil.copytree(run, f"copy{number}") for number in range(12)]
    cli("report", *copies)
    page = Page("comparison.html")
    colours = set(re.findall(r'color: (#\w+)">■', page.source.partition("</figcaption>")[0]))
    assert len(colours) == 12
    for colour in colours:
        styles = re.findall(rf'style="(fill: none;[^"]*stroke: {colour})', page.charts["loss"])
        assert sorted("dasharray" in style for style in styles) == [False, True]
