"""The names that people bring from transformers' Trainer and from Lightning, and what ours are."""

from collections.abc import Iterable

from accel_trainer.config.tree import flag
from accel_trainer.errors import UsageError

#: Our setting, with an example of its value.
SETTINGS: dict[tuple[str, ...], tuple[str, object]] = {
    ("learning_rate", "lr"): ("optim.lr", 3e-4),
    ("weight_decay",): ("optim.weight_decay", 0.01),
    ("max_grad_norm", "gradient_clip_val"): ("optim.clip", 1.0),
    ("lr_scheduler_type", "lr_scheduler", "scheduler"): ("schedule.name", "cosine"),
    ("warmup_steps", "warmup_ratio"): ("schedule.warmup", "3%"),
    ("num_train_epochs", "max_epochs", "epochs"): ("duration", "3ep"),
    ("max_steps",): ("duration", 500),
    ("max_time",): ("time_limit", "4h"),
    ("per_device_train_batch_size",): ("micro_batch_size", 8),
    ("gradient_accumulation_steps", "accumulate_grad_batches"): ("batch_size", 64),
    ("per_device_eval_batch_size",): ("eval.batch_size", 8),
    ("metric_for_best_model", "monitor"): ("eval.metric", "loss"),
    ("greater_is_better",): ("eval.mode", "max"),
    ("eval_steps", "eval_strategy", "val_check_interval", "check_val_every_n_epoch"): ("eval.every", 100),
    ("eval_on_start", "num_sanity_val_steps"): ("eval.at_start", True),
    ("save_steps", "save_strategy"): ("checkpoint.every", 100),
    ("save_total_limit",): ("checkpoint.keep", 2),
    ("logging_steps", "log_every_n_steps"): ("log.every", 20),
    ("report_to", "logger"): ("wandb.mode", "disabled"),
    ("output_dir", "default_root_dir"): ("out", "runs/mine"),
    ("fp16", "bf16"): ("precision", "bf16"),
    ("dataloader_num_workers", "num_workers"): ("workers", 4),
    ("gradient_checkpointing",): ("activation_checkpointing", True),
    ("torch_compile",): ("compile", "on"),
    ("fsdp", "strategy"): ("parallel", "fsdp"),
    ("use_cpu", "accelerator"): ("device", "cpu"),
    ("fast_dev_run",): ("debug", True),
}
#: On the command line, also those of transformers' example scripts and of TRL.
OF_SCRIPTS: dict[tuple[str, ...], tuple[str, object]] = {
    ("model_name_or_path",): ("model.name", "NAME"),
    ("dataset_name", "train_file"): ("data.path", "FILE"),
    ("validation_file",): ("data.val_path", "FILE"),
    ("max_length", "max_seq_length", "block_size"): ("data.context", 1024),
    ("lora_r", "use_peft"): ("model.lora_rank", 16),
    ("lora_alpha",): ("model.lora_alpha", 32),
}
NOT_NEEDED = {
    ("resume_from_checkpoint", "ckpt_path"): "the same `out`, which resumes by itself",
    ("load_best_model_at_end", "remove_unused_columns", "do_train", "do_eval"): "nothing, since that is always done",
}
OF_FIT = {
    ("optimizers",): "`optimizer` and `schedule`",
    ("eval_dataset", "val_dataloaders"): "`val_data`",
    ("data_collator", "collate_fn"): "`collate`",
    ("compute_metrics",): "`metrics`, a function of the predictions and the targets",
    ("compute_loss_func", "criterion", "loss_fn"): "`loss`",
    ("callbacks",): '`on_evaluation`, or eval={"patience": ...} for early stopping',
    ("args",): "a keyword for each setting, or `config`",
}
_MEANINGS = {
    "batch_size": ", which counts a whole update",
    "micro_batch_size": "; the batch size counts a whole update",
}


def refuse_other_keywords(keywords: Iterable[str]) -> None:
    advice = {names: _as_keyword(key, value) + _MEANINGS.get(key, "") for names, (key, value) in SETTINGS.items()}
    ours = {name: instead for names, instead in (advice | NOT_NEEDED | OF_FIT).items() for name in names}
    if lines := [f"unknown setting '{name}'. Use {ours[name]}." for name in keywords if name in ours]:
        raise UsageError("fit: " + "\n".join(lines))


def refuse_other_flags(words: Iterable[str], own: Iterable[str]) -> None:
    """`own` has the dotted names of the task's settings, which may well be among these."""
    known = set(own)
    advice = {
        names: flag(key) + ("" if value is True else f" (such as {value})") + _MEANINGS.get(key, "")
        for names, (key, value) in (SETTINGS | OF_SCRIPTS).items()
        if key in known
    }
    ours = {flag(name): text for names, text in (advice | NOT_NEEDED).items() for name in names if name not in known}
    given = {word: word.partition("=")[0].replace("_", "-") for word in words}
    if lines := [f"There is no flag {word}. Use {ours[name]}." for word, name in given.items() if name in ours]:
        raise UsageError("\n".join(lines))


def _as_keyword(key: str, value: object) -> str:
    section, _, name = key.rpartition(".")
    shown = f'"{value}"' if isinstance(value, str) else value
    return f'{section}={{"{name}": {shown}}}' if section else f"{name}={shown}"
