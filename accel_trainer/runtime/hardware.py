"""Which device and precision a run gets, and how its kernels are set up."""

import os

import torch

from accel_trainer.config.schema import Config
from accel_trainer.errors import UsageError
from accel_trainer.runtime import compat, launcher
from accel_trainer.runtime.malloc import keep_freed_memory


def choose_device_type(config: Config) -> str:
    """`cuda` or `cpu`."""
    if config.device == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda: torch finds no CUDA device. Use --device cpu or auto.")
    if config.device == "cpu":
        return "cpu"
    if config.device == "auto" and (launcher.wants_cpu() or not torch.cuda.is_available()):
        return "cpu"
    if launcher.local_world_size() > torch.cuda.device_count():
        raise UsageError(
            f"{launcher.local_world_size()} processes were started on a machine with {torch.cuda.device_count()} "
            "GPU(s). Start one for each GPU, or use --device cpu."
        )
    return "cuda"


def choose_precision(config: Config, cuda: bool) -> str:
    asked = launcher.precision() if config.precision == "auto" else config.precision
    if asked not in (None, "fp32", "bf16", "fp16"):
        raise UsageError(f"The launcher asks for {asked}, which is not supported. Use bf16, fp16 or no.")
    if asked:
        return asked
    if cuda:
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Without matrix units, bf16 on a CPU is slower than fp32, by up to 30 times.
    return "bf16" if compat.cpu_has_amx() else "fp32"


def configure_kernels(config: Config, cuda: bool) -> None:
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if config.deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(config.deterministic)
    if cuda:
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cudnn.allow_tf32 = True
        torch.backends.cudnn.benchmark = not config.deterministic
    else:
        keep_freed_memory()
