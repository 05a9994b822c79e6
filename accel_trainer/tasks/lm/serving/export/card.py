"""The model card: README.md, with the front matter that the hub reads."""

import json
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from accel_trainer import UsageError, printable, read_json
from accel_trainer.tasks.lm.models.pretrained.model_config import ModelRecord
from accel_trainer.tasks.lm.objectives.reference import REFERENCE_FILE
from accel_trainer.tasks.lm.serving.export.check import Difference
from accel_trainer.tasks.lm.serving.export.formats import ExportFormat

DATA_SETTINGS = (
    *("data.path", "data.mix", "data.subset", "data.split", "data.revision", "data.val_path", "data.val_split"),
    *("data.test_path", "data.test_split", "score.choices"),
)
TRAINING_SETTINGS = (
    *("objective", "duration", "batch_size", "optim.name", "optim.lr", "optim.weight_decay", "seed"),
    *("precision", "data.context", "data.tokenizer", "data.chat_template", "data.new_tokens"),
)
LORA_SETTINGS = tuple(
    f"model.{name}"
    for name in ("lora_rank", "lora_alpha", "lora_targets", "lora_dropout", "rslora", "dora", "trained_modules")
)
DECODER_SETTINGS = ("model.layers", "model.width", "model.heads")
OBJECTIVE_SETTINGS = {
    "dpo": ("dpo.beta", "dpo.loss"),
    "grpo": ("reward", "grpo.beta", "rollout.samples", "rollout.max_tokens", "rollout.temperature"),
    "distill": ("teacher", "distill.beta", "distill.temperature"),
}
DISTILLED = " It was distilled from a teacher, and its loss is the divergence from that."
#: Their values are the user's own text, in which a slash is no sign of a path.
NOT_PATHS = ("data.new_tokens",)

MEANINGLESS_AT_THE_START = ("val/reward_accuracy",)  # Before DPO's first update, all pairs tie.
MAX_STAGES = 20  # A run may have been moved to where the one that it began from was.
LAST_STAGE = " It was trained in stages. This card describes the last, and lists the earlier ones at the end."
IN_NF4 = (
    "The base model was rounded to 4 bits (NF4) for training. A merged model has the rounded weights, and so "
    "have any scores below, those before training too."
)
NOT_SCORED = (
    "These files were not scored. They are not quite the model that was trained, whose scores may not hold for them."
)
UNFINISHED = " The run had not finished: it was to take {total:,} updates."
VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
VLLM_USUAL_RANK = 16
ON_A_LOCAL_BASE = """```python
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

name = "."  # This folder, or its name on the hub.
base_name = "../base"  # The folder of the model that the adapter was trained on.
tokenizer = AutoTokenizer.from_pretrained(name{trust})
base = AutoModelForCausalLM.from_pretrained(base_name{trust})
if len(tokenizer) > base.get_input_embeddings().num_embeddings:
    base.resize_token_embeddings(len(tokenizer))
model = PeftModel.from_pretrained(base, name)
model.generation_config.eos_token_id = GenerationConfig.from_pretrained(name).eos_token_id
```"""

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def model_card(
    stored: Path,
    form: ExportFormat,
    dtype: str,
    difference: Difference,
    context: int,
    has_the_scores: bool,
    written: Path,
) -> str:
    """`stored` is the folder of the weights, and `written` that of their export."""
    config = read_json(stored / "config.json")
    record = read_json(stored / "weights.json")
    config["data"]["context"] = context
    has_lora = bool(config["model"]["lora_rank"])
    settings = [*TRAINING_SETTINGS]
    if has_lora:
        settings += LORA_SETTINGS
    if config["model"]["name"] == "decoder":
        settings += DECODER_SETTINGS
    if config.get("objective", "auto") == "auto":
        config["objective"] = "dpo" if (stored / REFERENCE_FILE).exists() else "sft"
    settings += OBJECTIVE_SETTINGS.get(config["objective"], ())
    config["reward"] = [term.rpartition(":")[2] for term in config.get("reward", ())]  # Without their files.

    summary = _summary_of(stored)
    introduction = _introduction(form, record["step"], has_lora)
    if summary.get("status", "finished") not in ("finished", "early_stopped"):
        introduction += UNFINISHED.format(total=summary["total_steps"])
    if config["objective"] == "distill":
        introduction += DISTILLED
    if config["init_from"]:
        introduction += LAST_STAGE
    scores = _scores(summary.get("initial_metrics", {}), record["metrics"]) if has_the_scores else NOT_SCORED

    sections = [
        _front_matter(form, config),
        introduction,
        *([IN_NF4] if has_lora and ModelRecord.read(stored).held == "nf4" else []),
        "## Use\n\n" + _usage(form),
        *(_for_vllm(read_json(written / "adapter_config.json")) if form.name == "adapter" else []),
        "## Data\n\n" + (_settings_table(config, DATA_SETTINGS) or "The language reference that comes with Python."),
        "## Training\n\n" + _settings_table(config, settings),
        "## Scores\n\n" + scores,
        f"The weights are stored in {dtype}. Loaded again, they gave logits within {difference.largest:.2g} of the "
        "run's on a short text.",
        *_earlier_stages(config),
    ]
    return "\n\n".join(sections) + "\n"


def _earlier_stages(config: dict[str, Any]) -> list[str]:
    """A section for each earlier stage, the latest first, as far back as their folders are still there."""
    sections: list[str] = []
    while config.get("init_from") and len(sections) < MAX_STAGES:
        title = "## An earlier stage\n\n"
        try:
            config = read_json(Path(config["init_from"]) / "config.json")
        except UsageError:
            return [*sections, title + "Its folder is gone, so its data is not known."]
        sections.append(title + _settings_table(config, (*DATA_SETTINGS, "duration", "batch_size", "data.new_tokens")))
    return sections


def _front_matter(form: ExportFormat, config: dict[str, Any]) -> str:
    """The hub takes only its own names here, and no folders."""
    fields: dict[str, Any] = {"library_name": form.library, "pipeline_tag": "text-generation"}
    fields["tags"] = ["accel-trainer", "lora"] if config["model"]["lora_rank"] else ["accel-trainer"]
    if form.base_name is not None and _HUB_NAME.fullmatch(form.base_name):
        fields["base_model"] = form.base_name
    data = config["data"]
    sources = [data["path"] or "", *(share.rpartition("=")[0] for share in data.get("mix", ()))]
    if on_the_hub := [source for source in sources if _HUB_NAME.fullmatch(source)]:
        fields["datasets"] = on_the_hub
    lines = [f"{key}: {json.dumps(value)}" for key, value in fields.items()]  # JSON is YAML too.
    return "\n".join(["---", *lines, "---"])


def _introduction(form: ExportFormat, step: int, has_lora: bool) -> str:
    if form.base_name is None:
        return f"# A language model\n\nTrained from scratch with accel-trainer, for {step:,} updates."
    base = "a local model" if form.has_a_local_base else _code(form.base_name)
    title = f"A LoRA adapter for {base}" if form.name == "adapter" else f"A fine-tuned version of {base}"
    commit = f" at commit {_code(form.base_commit)}" if form.base_commit else ""
    how = "through LoRA" if has_lora else "in all its weights"
    return (
        f"# {title}\n\nTrained from {base}{commit}, {how}, with accel-trainer, for {step:,} updates. "
        "See that model's card for its licence and its limits."
    )


def _usage(form: ExportFormat) -> str:
    trust = ", trust_remote_code=True" if form.trust_code else ""
    is_an_adapter = form.name == "adapter"
    if is_an_adapter and form.has_a_local_base:
        return ON_A_LOCAL_BASE.format(trust=trust)
    module, loader = form.loader.split(".")
    lines = [
        f"from {module} import {loader}",
        "from transformers import AutoTokenizer" + (", GenerationConfig" if is_an_adapter else ""),
        "",
        'name = "."  # This folder, or its name on the hub.',
        f"tokenizer = AutoTokenizer.from_pretrained(name{trust})",
        f"model = {loader}.from_pretrained(name{trust})",
    ]
    if is_an_adapter:  # Its loader takes the base model's, which may not end at the trained marker.
        lines.append("model.generation_config.eos_token_id = GenerationConfig.from_pretrained(name).eos_token_id")
    return "\n".join(["```python", *lines, "```"])


def _settings_table(config: dict[str, Any], keys: list[str] | tuple[str, ...]) -> str:
    """A table of those settings that have a value."""
    rows = []
    for key in keys:
        value = _setting(config, key)
        if value is None or value == [] or (value is False and key in LORA_SETTINGS):
            continue
        if isinstance(value, float):
            value = f"{value:.6g}"
        words = [str(word) for word in (value if isinstance(value, list) else [value])]
        shown = [_code(word) if key in NOT_PATHS else _unless_local(word) for word in words]
        rows.append([_code("--" + key.replace("_", "-")), " ".join(shown)])
    return _table(["Setting", "Value"], rows) if rows else ""


def _setting(config: dict[str, Any], key: str) -> Any:
    """A setting's value, or what it resolved to where the run noted that."""
    section, _, name = key.rpartition(".")
    value = (config.get(section, {}) if section else config).get(name)
    return config.get("resolved", {}).get(name, value) if value in (None, "auto") else value


def _for_vllm(adapter: Mapping[str, Any]) -> list[str]:
    """Remarks on where the adapter goes beyond what vLLM serves."""
    remarks = []
    if adapter.get("modules_to_save") or adapter.get("trainable_token_indices"):
        remarks.append(
            "vLLM cannot serve this adapter, which also has whole modules or tokens' rows. Serve the merged model."
        )
    elif adapter.get("use_dora"):
        remarks.append("vLLM cannot serve a DoRA adapter. Serve the merged model.")
    elif adapter["r"] > max(VLLM_RANKS):
        remarks.append(f"vLLM serves ranks up to {max(VLLM_RANKS)}. Serve the merged model.")
    elif adapter["r"] > VLLM_USUAL_RANK:
        remarks.append(
            f"vLLM needs `--max-lora-rank {min(rank for rank in VLLM_RANKS if rank >= adapter['r'])}` for it."
        )
    if {name.rpartition(".")[2] for name in adapter["target_modules"]} & {"embed_tokens", "lm_head", "wte"}:
        remarks.append("It adapts the embedding or the head, which vLLM takes only for some families of models.")
    return [" ".join(remarks)] if remarks else []


def _summary_of(stored: Path) -> dict[str, Any]:
    """The summary of the run that holds `stored`, unless that folder has been taken out of it."""
    run = stored.absolute().parent
    if run.name == "checkpoints":
        run = run.parent
    try:
        return read_json(run / "summary.json")
    except UsageError:
        return {}


def _scores(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    if not after:
        return "These weights were not validated."
    before = {name: value for name, value in before.items() if name not in MEANINGLESS_AT_THE_START}
    columns = {"Before training": before, "After": after} if before else {"After training": after}
    overall = [name for name in after if name.count("/") < 2]  # The others are named after local files.
    rows = [[_code(name), *(_number(scores.get(name)) for scores in columns.values())] for name in overall]
    return _table(["Metric", *columns], rows)


def _number(value: object) -> str:
    return f"{value:.4f}" if isinstance(value, int | float) else "-"


def _unless_local(name: str) -> str:
    """A run stores local paths as absolute ones, and they are nobody else's business."""
    return "(local)" if PurePath(name).is_absolute() else _code(name)


def _code(text: str) -> str:
    """A code span, in which Markdown and HTML mean nothing."""
    text = printable(text).replace("\n", "\\n").replace("\r", "\\r")
    if "`" not in text:
        return f"`{text}`"
    fence = "`" + max(re.findall("`+", text), key=len)
    return f"{fence} {text} {fence}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
