"""CPU and memory use of this process, sampled on a thread, and what the hardware could do."""

import re
import threading
import time
from typing import Any

import psutil
import torch

MIB = 2**20
SAMPLE_SECONDS = 0.5
#: The makers' figures for dense 16-bit matrix products. The first name that fits counts.
PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "V100-SXM2": 125,
    "T4": 65,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


def peak_tflops(resolved: dict[str, Any]) -> float | None:
    hardware = resolved["hardware"]
    if resolved["precision"] == "fp32" or re.search("MIG|Laptop", hardware):
        return None
    return next((peak for name, peak in PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", hardware)), None)


class Resources:
    def __init__(self, device: torch.device) -> None:
        self._gpu = device if device.type == "cuda" else None
        self._process = psutil.Process()
        self._latest: dict[str, float] = {}
        self._totals: dict[str, float] = {}
        self._peaks: dict[str, float] = {}
        self._samples = 0
        self._began = 0.0
        self._cpu_seconds_before = 0.0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="resources", daemon=True)

    def start(self) -> None:
        self._began = time.perf_counter()
        self._cpu_seconds_before = time.process_time()
        if self._gpu is not None:
            torch.cuda.reset_peak_memory_stats(self._gpu)
        self._sample()
        self._thread.start()

    def memory(self) -> dict[str, float]:
        return {name: value for name, value in self._latest.items() if name.endswith("_mib")}

    def _watch(self) -> None:
        while not self._done.wait(SAMPLE_SECONDS):
            self._sample()

    def _sample(self) -> None:
        now = {"cpu_percent": self._process.cpu_percent(), "memory_mib": self._process.memory_info().rss / MIB}
        if self._gpu is not None:
            now["gpu_memory_mib"] = torch.cuda.memory_allocated(self._gpu) / MIB
        for name, value in now.items():
            self._totals[name] = self._totals.get(name, 0.0) + value
            self._peaks[name] = max(self._peaks.get(name, 0.0), value)
        self._latest = now
        self._samples += 1

    def close(self) -> dict[str, float]:
        """Means and peaks. 100 percent is one core."""
        self._done.set()
        self._thread.join()
        self._sample()
        usage = {f"mean_{name}": total / self._samples for name, total in self._totals.items()}
        usage |= {f"peak_{name}": peak for name, peak in self._peaks.items()}
        cpu_seconds = time.process_time() - self._cpu_seconds_before
        usage["mean_cpu_percent"] = 100 * cpu_seconds / (time.perf_counter() - self._began)
        usage["peak_cpu_percent"] = max(usage["peak_cpu_percent"], usage["mean_cpu_percent"])
        if self._gpu is not None:
            usage["peak_gpu_memory_mib"] = torch.cuda.max_memory_allocated(self._gpu) / MIB
        return usage
