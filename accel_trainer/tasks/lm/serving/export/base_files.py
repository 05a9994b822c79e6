"""Giving an export its base model's own files, changed only where training changed them.

Each program reads those in its own way, and knows the base's. What transformers 5 writes in their place is silently
another model to older readers: they miss `rope_parameters`, and a chat template in a file of its own.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accel_trainer import from_transformers, read_json

#: All that describes a model, its tokenizer or its processor; and its licence.
KEPT = (
    *("config.json", "generation_config.json", "*processor_config.json", "chat_template.*", "LICENSE*", "NOTICE*"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "tekken.json"),
    *("*.model", "*.model.v*", "*.tiktoken"),
)
OF_THE_MODEL = ("config.json", "generation_config.json")
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
#: These keys of a config say where it was saved, or how its weights are stored.
OF_THE_SAVING = ("_name_or_path", "quantization_config")
TOKEN_SETTINGS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


def base_folder(name: str | None, commit: str | None) -> Path | None:
    """The base's folder, with its files but for the weights, or None if it is not to be had."""
    if name is None:
        return None
    if Path(name).is_absolute():
        return Path(name) if Path(name, "config.json").is_file() else None
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=commit, allow_patterns=list(KEPT), ignore_patterns=["*/*"]))
    except OSError:
        return None


def restore(folder: Path, base: Path | None, tokenizer: Any, trust_code: bool) -> None:
    """`folder` has what transformers saved, of a whole model or an adapter. `tokenizer` is the one in it."""
    if (folder / "config.json").exists():
        _write(folder / "config.json", _config_for(folder, base, trust_code))
    if base is not None and _extends_that_of(base, tokenizer, trust_code):
        _take_tokenizer_files(folder, base, tokenizer)
    else:
        settings = read_json(folder / TOKENIZER_CONFIG)
        _write(folder / TOKENIZER_CONFIG, _for_older_readers(settings))
    _set_template(folder, tokenizer.chat_template)


# config.json


def _config_for(folder: Path, base: Path | None, trust_code: bool) -> dict[str, Any]:
    saved = read_json(folder / "config.json")
    original = {} if base is None else read_json(base / "config.json")
    if original.get("model_type") != saved["model_type"]:
        return _with_older_names(saved)
    with from_transformers("--model.name", base, trust_code=trust_code) as transformers:
        as_loaded = (
            transformers.AutoConfig.from_pretrained(each, trust_remote_code=trust_code) for each in (base, folder)
        )
        before, after = (json.loads(config.to_json_string(use_diff=False)) for config in as_loaded)
    return _with_older_names(_patched(original, before, after))


def _patched(original: Mapping[str, Any], before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """`original`, with what changed from `before` to `after`."""
    patched = {key: value for key, value in original.items() if key not in OF_THE_SAVING}
    for key, value in after.items():
        if key in (*OF_THE_SAVING, "transformers_version") or value == before.get(key):
            continue
        is_a_section = all(isinstance(each, Mapping) for each in (value, before.get(key), original.get(key)))
        patched[key] = _patched(original[key], before[key], value) if is_a_section else value
    return patched


def _with_older_names(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config with transformers 4's names for its settings, beside the new ones."""
    named = dict(config)
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, Mapping):
            named[key] = _with_older_names(value)
    if "dtype" in named:
        named["torch_dtype"] = named["dtype"]
    rope = named.get("rope_parameters") or {}
    if local := rope.get("sliding_attention"):  # As in Gemma 3.
        named.setdefault("rope_local_base_freq", local["rope_theta"])
    rope = rope.get("full_attention", rope)
    if "rope_theta" in rope:
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        named.setdefault("rope_theta", rope["rope_theta"])
        if scaling.get("rope_type", "default") != "default":
            named.setdefault("rope_scaling", scaling | {"rope_theta": rope["rope_theta"]})
    return named


# The tokenizer


def _extends_that_of(base: Path, tokenizer: Any, trust_code: bool) -> bool:
    if not (base / TOKENIZER_CONFIG).exists() and not (base / "tokenizer.json").exists():
        return False
    with from_transformers("--model.name", base, trust_code=trust_code) as transformers:
        own = transformers.AutoTokenizer.from_pretrained(base, trust_remote_code=trust_code).get_vocab()
    ours = tokenizer.get_vocab()
    return own.items() <= ours.items() and ours.keys() - own.keys() <= tokenizer.get_added_vocab().keys()


def _take_tokenizer_files(folder: Path, base: Path, tokenizer: Any) -> None:
    # transformers may choose the class by config.json, which an adapter lacks.
    own_class = {} if (folder / "config.json").exists() else {"tokenizer_class": type(tokenizer).__name__}
    for file in {file for pattern in KEPT for file in base.glob(pattern)}:
        if file.is_file() and file.name not in OF_THE_MODEL:
            shutil.copyfile(file, folder / file.name)

    settings = _for_older_readers(read_json(folder / TOKENIZER_CONFIG) | own_class)
    description = read_json(folder / "tokenizer.json", limit=2**30) if (folder / "tokenizer.json").exists() else {}
    known = {token["id"] for token in description.get("added_tokens", ())}
    known |= {int(index) for index in settings.get("added_tokens_decoder", ())}
    added = {
        index: token
        for index, token in tokenizer.added_tokens_decoder.items()
        if index not in known and not token.special
    }
    if added:
        entries = {index: {name: getattr(token, name) for name in TOKEN_SETTINGS} for index, token in added.items()}
        if description:
            description["added_tokens"] += [{"id": index, **entry} for index, entry in entries.items()]
            _write(folder / "tokenizer.json", description)
        if "added_tokens_decoder" in settings:
            settings["added_tokens_decoder"] |= {str(index): entry for index, entry in entries.items()}
        if (folder / "tokenizer.model").exists():  # Whose readers look for further tokens here.
            earlier = read_json(folder / "added_tokens.json") if (folder / "added_tokens.json").exists() else {}
            _write(folder / "added_tokens.json", earlier | {token.content: index for index, token in added.items()})
    _write(folder / TOKENIZER_CONFIG, settings)


def _for_older_readers(settings: Mapping[str, Any]) -> dict[str, Any]:
    """tokenizer_config.json as transformers 4 takes it, and without where it was loaded from."""
    kept = {key: value for key, value in settings.items() if key != "name_or_path" and not key.endswith("_file")}
    if kept.get("tokenizer_class") == "TokenizersBackend":
        kept["tokenizer_class"] = "PreTrainedTokenizerFast"
        kept.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if isinstance(kept.get("extra_special_tokens"), list):
        kept["additional_special_tokens"] = kept.pop("extra_special_tokens")
    return kept


def _set_template(folder: Path, template: str | Mapping[str, str] | None) -> None:
    """Put the template in each place where a reader looks."""
    if not template:
        return
    by_name = {"default": template} if isinstance(template, str) else template
    listed = [{"name": name, "template": each} for name, each in by_name.items()]
    settings = read_json(folder / TOKENIZER_CONFIG)
    _write(folder / TOKENIZER_CONFIG, settings | {"chat_template": template if isinstance(template, str) else listed})
    if "default" in by_name:
        (folder / TEMPLATE).write_text(by_name["default"], "utf-8")
        if (folder / "chat_template.json").exists():
            _write(folder / "chat_template.json", {"chat_template": by_name["default"]})


def _write(file: Path, content: Mapping[str, Any]) -> None:
    """A file that says as much already stays as it is."""
    if not file.exists() or read_json(file, limit=2**30) != content:
        file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")
