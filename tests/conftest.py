import multiprocessing
import os
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("WANDB_", "ACCELERATE_"))]:
    del os.environ[name]
if os.environ.get("ACCEL_TRAINER_DATA"):  # Each test has its own working folder.
    os.environ["ACCEL_TRAINER_DATA"] = str(Path(os.environ["ACCEL_TRAINER_DATA"]).expanduser().resolve())
_datasets_cache = tempfile.TemporaryDirectory()
os.environ.setdefault("HF_DATASETS_CACHE", _datasets_cache.name)
os.environ |= {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false", "OMP_NUM_THREADS": "1"}
if os.uname().sysname == "Linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _isolated(request, tmp_path, monkeypatch):
    """Each test has its own working folder, and all but the GPU tests run on the CPU on any machine."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCEL_TRAINER_CACHE", str(tmp_path / ".cache"))
    if request.node.get_closest_marker("gpu") is None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    yield
    for process in multiprocessing.active_children():  # Those of a test that failed before it had waited for them.
        process.kill()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def reference(tmp_path):
    return tmp_path / "reference"
