"""Two pretend GPUs, on which torch's CUDA code runs without any.

    python tests/pretend_gpu accelerate launch --config_file launch/fsdp.yaml --num_processes 2 recipes/lm.py

driver.c answers in CUDA's place, with host memory. kernels.py gives each CUDA kernel the CPU's, and libraries.py puts
gloo in NCCL's place and eager code in Inductor's. All above that is the real thing: torch's allocator, autocast,
GradScaler, DDP and FSDP, and this project. Mixed devices are refused as CUDA refuses them, and
`torch.cuda.set_sync_debug_mode` reports the waits. It cannot show NCCL, Triton, CUDA graphs, races or speed.
"""

import functools
import importlib.util
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


def _folder_with(package, header):
    spec = importlib.util.find_spec(package)
    found = [path for folder in spec.submodule_search_locations for path in Path(folder).glob(header)] if spec else []
    return found[0] if found else None


@functools.cache
def _header_folders():
    """torch's wheels bring CUDA's headers, but for a few that Triton's has."""
    return [_folder_with("nvidia", "cu13/include"), _folder_with("triton", "backends/nvidia/include")]


def obstacle():
    """Why this machine cannot have them, or None."""
    if not all(_header_folders()):
        return "the pretend GPU needs a build of torch for CUDA 13"
    if not shutil.which("gcc"):
        return "the pretend GPU needs gcc"
    return None


@functools.cache
def _built():
    """The folder, which lasts as long as this process."""
    folder = tempfile.TemporaryDirectory()
    includes = [f"-I{path}" for path in _header_folders()]
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", Path(folder.name, "libcuda.so.1")]
    subprocess.run(["gcc", *options, *includes, HERE / "driver.c"], check=True)
    return folder


def variables():
    """A process that is started with these, and any that it starts, finds the GPUs."""
    paths = [str(HERE / "site"), str(HERE.parent), os.environ.get("PYTHONPATH")]
    return {
        "LD_PRELOAD": str(Path(_built().name, "libcuda.so.1")),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
    }
