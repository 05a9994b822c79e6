"""Which device and precision a run gets, and how its kernels are set up."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor

from accel_trainer.config.schema import Config
from accel_trainer.errors import UsageError
from accel_trainer.runtime import compat, launcher
from accel_trainer.runtime.malloc import keep_freed_memory

log = logging.getLogger(__name__)

ALLOCATOR_VARIABLES = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}

_cpu_stands_for_a_gpu = False


def choose_device_type(config: Config) -> str:
    """`cuda` or `cpu`."""
    if config.device == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda: torch finds no CUDA device. Use --device cpu or auto.")
    if config.device == "cpu":
        return "cpu"
    if not torch.cuda.is_available():
        _name_the_unused_device()
        return "cpu"
    if launcher.local_world_size() > torch.cuda.device_count():
        raise UsageError(
            f"{launcher.local_world_size()} processes were started on a machine with {torch.cuda.device_count()} "
            "GPU(s). Start one for each GPU, or use --device cpu."
        )
    return "cuda"


def _name_the_unused_device() -> None:
    others = {"Apple's GPU (MPS)": torch.backends.mps.is_available(), "Intel's GPU (XPU)": torch.xpu.is_available()}
    for name, is_there in others.items():
        if is_there:
            log.warning("%s is not supported, so this runs on the CPU. --device cpu says so without a warning.", name)


def memory_bytes(device: torch.device) -> float:
    """The most that one process could have."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return (psutil.virtual_memory().total + psutil.swap_memory().total) / launcher.local_world_size()


def on_gpu(tensor: Tensor) -> bool:
    """Whether it is on a GPU or, under `accel-trainer plan`, would be."""
    return tensor.is_cuda or _cpu_stands_for_a_gpu


@contextmanager
def cpu_standing_for_a_gpu() -> Iterator[None]:
    global _cpu_stands_for_a_gpu
    _cpu_stands_for_a_gpu = True
    try:
        yield
    finally:
        _cpu_stands_for_a_gpu = False


def choose_precision(config: Config, cuda: bool) -> str:
    if config.precision != "auto":
        return config.precision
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
        if not os.environ.keys() & ALLOCATOR_VARIABLES:
            compat.use_expandable_segments()  # Batches of many shapes would otherwise fragment the memory.
        torch.backends.cuda.matmul.allow_tf32 = config.tf32
        torch.backends.cudnn.allow_tf32 = config.tf32
        torch.backends.cudnn.benchmark = not config.deterministic
    else:
        keep_freed_memory()


@contextmanager
def kernels_for_any_shape() -> Iterator[None]:
    """cuDNN plans its attention, and searches for convolutions, anew for each shape. That pays only in training."""
    plans_attention = torch.backends.cuda.cudnn_sdp_enabled()
    searches = torch.backends.cudnn.benchmark
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(plans_attention)
        torch.backends.cudnn.benchmark = searches
