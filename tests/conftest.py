import multiprocessing
import os
import tempfile
from pathlib import Path

import pretend_gpu
import pytest
import torch
from harness import DRAWS_CHARTS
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


# The tier that `make check` runs: whole files, and single tests by the start of their name.
QUICK = (
    "config/",
    "data/",
    "io/",
    "optim/",
    "loop/test_evaluation.py",
    "loop/test_update.py",
    "tasks/detection/test_detection_files.py",
    "tasks/detection/test_detection_model.py",
    "tasks/lm/test_lm_data.py",
    "tasks/lm/test_lm_head.py",
    "tasks/traffic/test_traffic_files.py",
    "tasks/traffic/test_traffic_models.py",
    "test_architecture.py",
    "test_public.py::test_the_generated_reference",
    "test_public.py::test_the_manual_names",
    "test_public.py::test_the_public_api",
    "test_release.py::test_the_same_command",
)


# In these, the harness's processes draw their reports' charts. Processes that are started otherwise always do.
WITH_CHARTS = (
    "api/test_sweep.py::test_a_sweep_resumes_passes_a_diverged_trial",
    "loop/test_divergence.py",
    "reporting/",
    "test_public.py",
    "test_release.py",
)


def pytest_itemcollected(item):
    if item.nodeid.removeprefix("tests/").startswith(QUICK):
        item.add_marker(pytest.mark.quick)


def _give_gpus(monkeypatch, count=1):
    """Real ones if the machine has any, or else pretend ones. Either way there is no hub, as on a cluster's node."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if torch.cuda.is_available():
        if torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} GPUs")
        return
    if reason := pretend_gpu.obstacle():
        pytest.skip(reason)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in pretend_gpu.variables().items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def _isolated(request, tmp_path, monkeypatch):
    """Each test has its own working folder, and all but the GPU tests run on the CPU on any machine."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCEL_TRAINER_CACHE", str(tmp_path / ".cache"))
    if request.node.nodeid.removeprefix("tests/").startswith(WITH_CHARTS):
        monkeypatch.setenv(DRAWS_CHARTS, "1")
    if request.node.get_closest_marker("gpu") is None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    else:
        _give_gpus(monkeypatch, *request.node.get_closest_marker("gpu").args)
    yield
    for process in multiprocessing.active_children():  # Those of a test that failed before it had waited for them.
        process.kill()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def reference(tmp_path):
    return tmp_path / "reference"
