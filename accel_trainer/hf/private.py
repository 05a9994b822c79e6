"""What transformers and datasets have no public name for. Each says when it can go."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

#: By these, transformers' losses ask whether there are other processes.
ASKING_FOR_PROCESSES = ("is_accelerate_available", "_is_torch_distributed_initialized")


def compile_chat_template(source: str) -> Any:
    """Compile it in transformers' sandbox. It can go when `render_jinja_template` takes a clock among its variables."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source)


def forget_kernels(config: Any) -> None:
    """A config may name kernels on the hub, which would be fetched and run. It can go when they have setters."""
    config._attn_implementation = None
    config._experts_implementation = None


@contextmanager
def losses_of_one_process() -> Iterator[None]:
    """Within this, transformers' detection losses average over no other processes. It can go when they take a count."""
    losses = [module for name, module in list(sys.modules.items()) if name.startswith("transformers.loss.")]
    with ExitStack() as stack:
        for module in losses:
            for name in vars(module).keys() & ASKING_FOR_PROCESSES:
                stack.enter_context(patch.object(module, name, lambda *_: False))
        yield


def fingerprint_of(table: Any) -> str:
    """What changes with a `datasets.Dataset`'s content. It can go when that is public."""
    return table._fingerprint
