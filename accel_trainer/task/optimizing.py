"""The part of a task that the optimizer and the runtime ask, once, as a run is set up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from accel_trainer.config.schema import FROM_SCRATCH_LR
from accel_trainer.io.splits import Split
from accel_trainer.task.data import Batch
from accel_trainer.task.starting_pass import StartingPass
from accel_trainer.task.training import ConfigT, Training

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_THINNEST_HIDDEN_MATRIX = 8


@dataclass
class ParameterGroup:
    """Parameters that the optimizer treats alike."""

    parameters: list[nn.Parameter]
    decay: bool = True
    hidden: bool = False  # Matrices between hidden layers: those that Muon takes.
    lr_scale: float = 1.0


class Optimizing(Training[ConfigT]):
    """What is asked as a run is set up: the optimizer, the schedule, and hints for speed and memory."""

    #: The default for optimizers that decouple it. As L2 the same number would be far too strong.
    weight_decay: ClassVar[float] = 0.01
    #: Read in training and under `evaluate`, once `run_mode` is settled. It may be a cached property.
    starting_pass: StartingPass | None = None

    def default_lr(self) -> float:
        """The peak learning rate, unless --optim.lr gives one."""
        return FROM_SCRATCH_LR[self.config.optim.name]

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer | None:
        """Your own, in place of the one that the --optim flags describe. Clipping and the schedule still apply."""
        return None

    def build_schedule(self, total_steps: int) -> Callable[[int], float] | None:
        """Your own: the share of the peak learning rate, given how many updates have been taken."""
        return None

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        """Hidden matrices; other matrices (embeddings, the last layer, thin filters); and norms and biases."""
        modules = list(model.modules())
        layers = [module for module in modules if isinstance(module, (nn.Linear, *_CONVOLUTIONS))]
        embeddings = [module for module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
        norms = [module for module in modules if "Norm" in type(module).__name__]
        at_the_ends = {parameter for module in [*embeddings, *layers[-1:]] for parameter in module.parameters()}
        in_norms = {parameter for module in norms for parameter in module.parameters(recurse=False)}

        hidden = ParameterGroup([], hidden=True)
        other = ParameterGroup([])
        vectors = ParameterGroup([], decay=False)
        for name, parameter in model.named_parameters():
            if parameter.numel() == 1 or parameter.ndim < 2 or name.endswith("bias") or parameter in in_norms:
                vectors.parameters.append(parameter)
            elif parameter in at_the_ends or _is_thin(parameter):
                other.parameters.append(parameter)
            else:
                hidden.parameters.append(parameter)
        return [hidden, other, vectors]

    def eval_batch_size(self, micro_batch_size: int) -> int:
        """The batch size for scoring, unless --eval.batch-size gives one."""
        return micro_batch_size

    def compiles_by_block(self) -> bool:
        """Whether to compile each member of the model's outermost ModuleLists, and not the whole. FSDP always does."""
        return False

    def largest_batch(self, split: Split, size: int) -> Batch | None:
        """The batch of `size` examples that needs the most memory, for `accel-trainer plan`.

        None takes the first ones.
        """
        return None


def _is_thin(matrix: Tensor) -> bool:
    rows = len(matrix)
    return min(rows, matrix.numel() // max(1, rows)) < _THINNEST_HIDDEN_MATRIX
