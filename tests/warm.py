"""What the harness's server does once, so that the thousands of processes forked from it need not."""

import gc
import importlib.util
import pkgutil
import shutil
import sys
from unittest.mock import patch

import torch  # noqa: F401 (the pretend GPU comes with it)

import accel_trainer

LIBRARIES = (
    "datasets",
    "onnxscript.function_libs.torch_lib.ops",
    "pandas",
    "peft",
    "pytest",
    "s3fs",
    "timm",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
)


def import_everything():
    has_gpus = bool(shutil.which("nvidia-smi")) or "pretend_gpu" in sys.modules
    # Once this process has asked CUDA anything, no fork can use a GPU. torch 2.11's compiler asks as it is imported.
    with patch("torch.cuda.is_available", lambda: has_gpus):
        importlib.import_module("torch._inductor.runtime.benchmarking")
    for name in LIBRARIES:
        if importlib.util.find_spec(name.partition(".")[0]):  # A machine with a GPU may have only some.
            importlib.import_module(name)
    left_out = ["accel_trainer.__main__"]
    if has_gpus or not importlib.util.find_spec("bitsandbytes"):  # It starts CUDA too.
        left_out.append("accel_trainer.optim.adamw8bit")
    for module in pkgutil.walk_packages(accel_trainer.__path__, "accel_trainer."):
        if module.name not in left_out:
            importlib.import_module(module.name)


def fill_caches():
    """Those of the flags' parser and validator, of matplotlib's fonts, and of the report's template."""
    import toy

    from accel_trainer.api.recipes import RECIPES, load_recipe
    from accel_trainer.reporting.html import charts, history, page

    for kind in (toy.ToyConfig, *(load_recipe(recipe, "config") for recipe in RECIPES)):
        accel_trainer.parse(kind, [])
    line = charts.Line("train", "black", [history.Point(0, 1.0)], is_validation=False)
    chart = charts.Chart("loss", [line], [], last_step=1)
    charts.as_svgs([chart], page.SMALL)
    charts.as_png(chart, page.LOSS_PNG)
    page._template()


import_everything()
fill_caches()
gc.freeze()  # Or collecting would touch, and so copy, all the memory that a fork shares with the server.
