"""Keywords that people bring from transformers' Trainer and from Lightning, and what ours are."""

from collections.abc import Mapping
from typing import Any

from accel_trainer.errors import UsageError

OURS = {
    ("learning_rate", "lr"): 'optim={"lr": ...}',
    ("weight_decay",): 'optim={"weight_decay": ...}',
    ("max_grad_norm", "gradient_clip_val"): 'optim={"clip": ...}',
    ("optimizers",): "`optimizer` and `schedule`",
    ("lr_scheduler_type", "lr_scheduler", "scheduler"): 'schedule={"name": ...}',
    ("warmup_steps", "warmup_ratio"): 'schedule={"warmup": ...}, with updates or a share such as "3%"',
    ("num_train_epochs", "max_epochs", "epochs"): 'duration="3ep"',
    ("max_steps",): "`duration`",
    ("max_time",): "`time_limit`",
    ("per_device_train_batch_size",): "`micro_batch_size`, with `batch_size` for the whole update",
    ("gradient_accumulation_steps", "accumulate_grad_batches"): "a `batch_size` larger than `micro_batch_size`",
    ("per_device_eval_batch_size",): 'eval={"batch_size": ...}',
    ("eval_dataset", "val_dataloaders"): "`val_data`",
    ("data_collator", "collate_fn"): "`collate`",
    ("compute_metrics",): "`metrics`, a function of the predictions and the targets",
    ("compute_loss_func", "criterion", "loss_fn"): "`loss`",
    ("callbacks",): '`on_evaluation`, or eval={"patience": ...} for early stopping',
    ("metric_for_best_model", "monitor"): 'eval={"metric": ..., "mode": "max" or "min"}',
    ("greater_is_better",): 'eval={"mode": "max"}',
    ("eval_steps", "eval_strategy", "val_check_interval", "check_val_every_n_epoch"): 'eval={"every": ...}',
    ("eval_on_start", "num_sanity_val_steps"): 'eval={"at_start": True}',
    ("save_steps", "save_strategy"): 'checkpoint={"every": ...}',
    ("save_total_limit",): 'checkpoint={"keep": ...}',
    ("logging_steps", "log_every_n_steps"): 'log={"every": ...}',
    ("report_to", "logger"): 'wandb={"mode": ...} or log={"tensorboard": True}',
    ("output_dir", "default_root_dir"): "`out`",
    ("resume_from_checkpoint", "ckpt_path"): "the same `out`, which resumes by itself",
    ("fp16", "bf16"): 'precision="bf16" or "fp16"',
    ("dataloader_num_workers", "num_workers"): "`workers`",
    ("gradient_checkpointing",): "activation_checkpointing=True",
    ("torch_compile",): 'compile="on"',
    ("fsdp", "strategy"): 'parallel="fsdp"',
    ("use_cpu", "accelerator"): "`device`",
    ("fast_dev_run",): "debug=True",
    ("args",): "a keyword for each setting, or `config`",
    ("load_best_model_at_end", "remove_unused_columns"): "nothing, since that is always done",
}


def refuse_foreign_keywords(settings: Mapping[str, Any]) -> None:
    ours = {name: instead for names, instead in OURS.items() for name in names}
    if lines := [f"unknown setting '{name}'. Use {ours[name]}." for name in settings if name in ours]:
        raise UsageError("fit: " + "\n".join(lines))
