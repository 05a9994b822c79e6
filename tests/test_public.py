"""What users may rely on: the API, the flags, the wheel and the manual's examples."""

import dataclasses
import inspect
import json
import math
import operator
import os
import re
import runpy
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import tiny_models
import transformers
from harness import BIN, ROOT, Word, cli, summary
from labelled import coco_set
from PIL import Image
from pinned import RELEASES

import accel_trainer
from accel_trainer.api.recipes import RECIPES, load_recipe
from accel_trainer.config.tree import flag, flatten

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED = json.loads((RELEASES[-1] / "manual.json").read_text())
#: What the released manual shows and is gone. The changelog has the upgrade step for each.
REMOVED = ("Correction", "Task.corrected_reading")


def flags_of(config):
    return {flag(key) for key in flatten(dataclasses.asdict(config()))}


def test_the_public_api_has_every_name_and_argument_that_the_released_manual_shows():
    assert len(RELEASED["names"]) > 150
    assert all(name.rpartition(".")[2] in (ROOT / "CHANGELOG.md").read_text() for name in REMOVED)
    for name, parts in RELEASED["names"].items():
        if name in REMOVED:
            continue
        value = operator.attrgetter(name)(accel_trainer)
        if inspect.isfunction(value):
            present = list(inspect.signature(value).parameters)
            assert [part for part in present if part in parts] == [part for part in parts if part != "self"], name
        elif dataclasses.is_dataclass(value):  # Programs may give the fields by position.
            fields = [field.name for field in dataclasses.fields(value) if field.name in parts]
            assert fields == [part for part in parts if part in fields], name
            assert all(part in fields or hasattr(value, part) for part in parts), name


def test_the_public_api_has_every_released_flag_preset_and_command():
    for title, flags in RELEASED["flags"].items():
        recipe = title.strip("`").split()[-1]
        config = load_recipe(recipe, "config") if recipe in RECIPES else accel_trainer.Config
        assert flags and set(flags) <= flags_of(config), title
    assert all((ROOT / f"recipes/configs/{preset}.toml").exists() for preset in RELEASED["presets"])
    assert all(cli(command, "--help").stdout for command in RELEASED["commands"])


@pytest.mark.parametrize("name", ["flags", "api", "launcher"])
def test_the_generated_reference_is_up_to_date(name):
    assert runpy.run_path(ROOT / f"docs/{name}.py")["page"]() == (ROOT / f"docs/{name}.md").read_text()


def test_the_manual_names_only_flags_and_files_that_exist():
    known = set().union(*(flags_of(load_recipe(recipe, "config")) for recipe in RECIPES))
    for page in PAGES:
        text = page.read_text()
        assert {name.replace(".no-", ".") for name in re.findall(r"--[a-z]+\.[a-z][a-z-]+", text)} <= known, page
        assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text)), page


def classifiers_and_their_data():
    """Tiny models with random weights, and synthetic data, under the names that the manual uses."""
    words = tiny_models.tokenizer().inner
    words.pad_token = tiny_models.END
    words.save_pretrained("distilbert/distilbert-base-uncased")
    text = transformers.DistilBertConfig(dim=16, hidden_dim=16, n_layers=1, n_heads=2, vocab_size=len(words))
    transformers.DistilBertModel(text).save_pretrained("distilbert/distilbert-base-uncased")
    Path("reviews.csv").write_text("text,label\n" + "Yes.,1\nWhat is 3?,0\n" * 20)

    image = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    transformers.ResNetModel(image).save_pretrained("microsoft/resnet-50")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained("microsoft/resnet-50")
    for colour in ("red", "blue"):
        Path("photos", colour).mkdir(parents=True)
        for number in range(10):
            Image.new("RGB", (40 + number, 40), colour).save(f"photos/{colour}/{number}.png")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def examples(language):
    """Each page's, and those of the released manual unless today's page still has them all."""
    found = {page.name: blocks(page, language) for page in PAGES if blocks(page, language)}
    for title, released in RELEASED["examples"].items():
        name, its_language = title.split()
        if its_language == language and not set(released) <= set(found.get(name, ())):
            found[f"released {name}"] = released
    return [pytest.param("\n".join(each), id=name) for name, each in found.items()]


@pytest.mark.parametrize("code", examples("python"))
def test_the_manuals_python_runs(code):
    if "from_pretrained" in code:
        classifiers_and_their_data()
    Path("example.py").write_text(code)
    result = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True, check=False)
    assert result.returncode == 0 and "Finished at update" in result.stdout, result.stderr


@pytest.mark.parametrize("code", [each for each in examples("py") if "WaveTask" in each.values[0]])
def test_the_manuals_worked_task_trains_and_predicts(code):
    page = ROOT / "docs/own-task.md"
    Path("wave_task.py").write_text(code)
    train, _, predict = re.findall(r"^python (wave_task.py .*)", page.read_text(), re.MULTILINE)
    subprocess.run([sys.executable, *train.split()], check=True)
    printed = subprocess.run([sys.executable, *predict.split()], check=True, capture_output=True).stdout
    assert float(printed) == pytest.approx(math.sin(2 * 0.8), abs=0.05)
    assert summary(Path("runs/wave"))["metrics"]["test/worst_error"] < 0.1


@pytest.mark.parametrize("commands", examples("sh"))
def test_the_manuals_commands_run(commands):
    """On small synthetic files of the names that it uses, for two updates. test_launchers.py covers the launchers."""
    Path("book.txt").write_text("ROMEO: Once upon a time, and so on.\n" * 40)
    Path("another.txt").write_text("ROMEO: and so on, Once upon a time.\n" * 40)
    for name in ("speeds.csv", "recent.csv", "june.csv"):
        Path(name).write_text(
            "time,a,b\n" + "".join(f"2024-06-01 {n // 6:02d}:{n % 6}0,{n % 7 + 1},{n + 1}\n" for n in range(140))
        )
    for name in ("my_images", "more_images", "photos"):
        coco_set(name, [("train", 3)])
    tiny_models.write_rows("train.jsonl", tiny_models.pairs(20))
    turns = [{"role": "user", "content": "What is 3?"}, {"role": "assistant", "content": "It is 3."}]
    tiny_models.write_rows("chats.jsonl", [{"messages": turns}] * 20)
    tiny_models.write_rows("prompts.jsonl", [{"prompt": "What is 3?"}])
    preferences = [{"prompt": f"{n}?", "chosen": "Yes.", "rejected": "No."} for n in range(20)]
    tiny_models.write_rows("preferences.jsonl", preferences)
    tiny_models.save("llama", "HuggingFaceTB/SmolLM2-135M-Instruct")
    ran = 0
    for line in filter(None, commands.replace("\\\n", " ").splitlines()):
        line = re.sub(r"^(?:accelerate launch|launch/cpu.sh 2) recipes/(\w+).py", r"accel-trainer \1", line)
        if found := re.fullmatch(r"accel-trainer (lm|detection|traffic)(.*)", line):
            line = f"accel-trainer {found[1]} --duration 2 --eval.every 0 --batch-size 2 {found[2]}"
        line = re.sub(r"^accel-trainer (sweep )?lm", r"\g<0> --sample.tokens 4", line)
        program, *words = shlex.split(line, comments=True)
        assert program in ("accel-trainer", "make", "pip"), line
        if program == "accel-trainer":
            ran += cli(*map(Word, words)).codes == [0]
    assert ran


def test_the_wheel_trains_outside_the_checkout_without_any_extra(run):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert Path("site/accel_trainer/py.typed").exists() and next(Path("site").glob("*.dist-info/licenses/LICENSE"))
    extras = ["transformers", "tokenizers", "peft", "cv2", "timm", "torchvision", "h5py", "scipy", "openpyxl", "onnx"]
    Path("site/sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({extras}))")
    options = {"env": os.environ | {"PYTHONPATH": str(Path("site").absolute())}, "capture_output": True, "text": True}
    command = [BIN / "accelerate", "launch", "-m", "accel_trainer", "lm", "--config", "lm_shakespeare_fast"]
    result = subprocess.run([*command, "--duration", "3", "--out", run], **options, check=False)
    assert result.returncode == 0 and summary(run)["parameters"] < 250_000, result.stderr
    result = subprocess.run([sys.executable, "-m", "accel_trainer", "detection"], **options, check=False)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and "'PATH_TO_IT[detection]'" in result.stderr
