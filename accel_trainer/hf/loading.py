"""Loading from transformers: quietly, with its errors as messages, and with no kernels from the hub."""

import importlib
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn, TypeVar
from unittest.mock import patch

from accel_trainer.errors import RunError, UsageError, require_extra
from accel_trainer.io.retry import read_error

log = logging.getLogger(__name__)
# On some CPUs bitsandbytes warns that it did not get a kernel from the hub. We never use that one.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)

Model = TypeVar("Model")

#: The functions by which libraries fetch a kernel from the hub and run it, by their modules.
KERNEL_FETCHERS = {"kernels": "get_kernel", "transformers.integrations.hub_kernels": "get_kernel_hub"}


def import_transformers(needed_for: str, extra: str = "lm") -> Any:
    require_extra(needed_for, extra, "transformers")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers


@contextmanager
def from_transformers(flag: str, name: object, extra: str = "lm", trust_code: bool = False) -> Iterator[Any]:
    """Gives the transformers module, and turns what goes wrong into a message about `flag` and its value."""
    transformers = import_transformers(f"{flag} {name}", extra)
    importlib.import_module("transformers.integrations.hub_kernels")
    try:
        with hub_kernels_only_if(trust_code):
            yield transformers
    except RunError:
        raise
    except Exception as error:  # Each loader and the hub's client have errors of their own.
        if "trust_remote_code" in str(error):
            raise UsageError(f"{flag} {name} comes with code of its own. If you trust it, add --trust-code.") from None
        reason = " ".join(str(error).split())[:300]
        is_local = Path(str(name)).exists()
        problem = "cannot be loaded" if is_local else "does not exist here, and cannot be loaded from the hub"
        raise read_error(error, f"{flag} {name} {problem}: {reason}") from None


def require_all_weights(name: str, loading: Mapping[str, Any]) -> None:
    """Refuse a model whose file lacked tensors. `loading` is what `output_loading_info` gave."""
    missing, unused = (
        sorted(key for key in loading[kind] if not key.endswith("num_batches_tracked"))
        for kind in ("missing_keys", "unexpected_keys")
    )
    if missing:
        instead = f" It has others, such as {', '.join(unused[:3])}." if unused else ""
        raise UsageError(
            f"--model.name {name} lacks {len(missing)} of the model's tensors, which would be random: "
            f"{', '.join(missing[:3])}.{instead} To train from scratch, add --model.no-pretrained."
        )
    if unused:
        log.info("%s has %d tensors that the model does not use, such as %s.", name, len(unused), unused[0])


def import_bitsandbytes() -> Any:
    """On a CPU with bf16, merely importing it would fetch a kernel from the hub and run it."""
    if importlib.util.find_spec("kernels"):
        importlib.import_module("kernels")
    with hub_kernels_only_if(trusted=False):
        return importlib.import_module("bitsandbytes")


@contextmanager
def hub_kernels_only_if(trusted: bool) -> Iterator[None]:
    """It reaches the libraries that have been imported. One that can do without its kernel then does."""
    with ExitStack() as patches:
        for module, function in KERNEL_FETCHERS.items():
            if not trusted and hasattr(sys.modules.get(module), function):
                patches.enter_context(patch.object(sys.modules[module], function, _refuse_kernel))
        yield


def _refuse_kernel(name: str, *unused: object, **options: object) -> NoReturn:
    raise UsageError(f"The model asks for code from the hub, the kernel {name}. If you trust it, add --trust-code.")


def without_hub_layers(model: Model, trusted: bool) -> Model:
    """By default `from_pretrained` arranges for layers to be fetched from the hub, once the model is on a GPU."""
    modules: Any = model
    for module in [] if trusted else modules.modules():
        if vars(module).get("_use_kernels"):
            module.use_kernels = False
            log.info("%s uses torch's own layers. With --trust-code it would fetch the hub's.", type(module).__name__)
    return model
