"""Which device and precision a run gets, how its kernels and allocator are set up, and timing its work."""

import ctypes
import logging
import os
import platform
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor

from accel_trainer.config.schema import Config
from accel_trainer.errors import UsageError
from accel_trainer.runtime import compat
from accel_trainer.runtime.launch import launcher

log = logging.getLogger(__name__)


# Advice to glibc's allocator, which holds the tensors of a run on the CPU. Elsewhere it does nothing.

_LIBRARY = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# From malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """By default large blocks go back after each update, and the next one pays a fault for every page."""
    if _LIBRARY is not None and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        _LIBRARY.mallopt(_MMAP_THRESHOLD, 32 * 2**20)  # The most that it takes.
        _LIBRARY.mallopt(_TRIM_THRESHOLD, 2**30)


def keep_no_large_blocks() -> None:
    """Gathered weights come and go between small tensors that stay, and would leave gigabytes of holes."""
    if _LIBRARY is not None:
        _LIBRARY.mallopt(_MMAP_THRESHOLD, 2**20)
        _LIBRARY.malloc_trim(0)


def give_back_freed_memory() -> None:
    if _LIBRARY is not None:
        _LIBRARY.malloc_trim(0)


# Timing work that a GPU does later than it is asked to, without waiting for it.


class Stopwatch:
    def __init__(self) -> None:
        self._seconds = 0.0
        self._pending: deque[tuple[Any, Any]] = deque()  # Events before and after work on the GPU.

    @property
    def seconds(self) -> float:
        """The seconds of all the work that has ended."""
        self._collect()
        return self._seconds

    def _collect(self) -> None:
        while self._pending and self._pending[0][1].query():
            start, end = self._pending.popleft()
            self._seconds += start.elapsed_time(end) / 1000

    @contextmanager
    def running(self, on_the_gpu: bool) -> Iterator[None]:
        if not on_the_gpu:
            began = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - began
            return
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        self._pending.append((start, end))
        self._collect()  # So that events do not pile up when nobody asks.


# Which device and precision a run gets, and how its kernels are set up.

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
    """The precision of scores. On a CPU, `Runtime.choose_training_precision` may give updates a quicker one."""
    if config.precision != "auto":
        return config.precision
    if cuda:
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "fp32"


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
