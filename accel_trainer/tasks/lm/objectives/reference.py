"""DPO's reference: the log-probability of each answer under the model that the run began as."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from accel_trainer import Dataset, ExampleValues, RunMode, Split, StartingPass, UsageError
from accel_trainer.tasks.lm.data.datasets import PairBatch
from accel_trainer.tasks.lm.data.splits import Splits
from accel_trainer.tasks.lm.models.adapter import ModelAdapter

REFERENCE_FILE = "reference.safetensors"
NEEDED = "This data needs the run's reference, the model that it began as"


def answer_log_probs(adapter: ModelAdapter, model: nn.Module, batch: PairBatch) -> Tensor:
    """(pairs, 2): of the chosen answer, and of the rejected one."""
    return adapter.sequence_log_probs(model, batch).view(-1, 2)


class Reference(StartingPass):
    """The answers' first log-probabilities, stored with the run's weights under the digests of the splits."""

    title = "the reference log-probabilities"
    columns = 2

    def __init__(
        self,
        adapter: ModelAdapter,
        splits: Splits,
        mode: RunMode,
        load_weights: Callable[[nn.Module, dict[str, Tensor]], None],
    ) -> None:
        """`load_weights` gives a model those of an earlier stage."""
        self.adapter = adapter
        self.config = adapter.config
        self.splits = splits
        self.mode = mode
        self.load_weights = load_weights
        self._log_probs: dict[str, Tensor] = {}
        self._on_device: dict[Split, Tensor] = {}
        self._weights_digest: str | None = None

        # A new stage has a new reference: the weights that it is given, and not those that they began as.
        if not mode.is_a_new_run and mode.stored is not None and (mode.stored / REFERENCE_FILE).exists():
            self._read(mode.stored / REFERENCE_FILE)
        #: If not, and the run is not being trained, the model is its own reference.
        self._was_stored = self._weights_digest is not None

    def _key(self, split: Split) -> str:
        """A split's key. It has the name, since splits of one file may differ in nothing else."""
        return f"{split}: {self.splits.digests[f'{split}_text']}"

    def of(self, split: Split, pairs: Tensor) -> Tensor:
        """(pairs, 2). Before the pass they are NaN, which only the trials of --micro-batch-size auto may see."""
        known = self._log_probs.get(self._key(split))
        if known is None:
            return torch.full((len(pairs), self.columns), math.nan, device=pairs.device)
        if split not in self._on_device:
            self._on_device[split] = known.to(pairs.device)
        return self._on_device[split][pairs]

    # Storing it

    def files(self) -> dict[str, bytes]:
        assert self._weights_digest is not None
        return {REFERENCE_FILE: safetensors.torch.save(self._log_probs, metadata={"weights": self._weights_digest})}

    def _read(self, path: Path) -> None:
        self._log_probs = safetensors.torch.load(path.read_bytes())  # Not mapped, since old checkpoints are removed.
        with safetensors.safe_open(path, framework="pt") as file:
            self._weights_digest = file.metadata()["weights"]

    # Computing it

    def missing(self) -> Mapping[Split, Dataset]:
        in_order = self.splits.in_order
        return {split: pairs for split, pairs in in_order.items() if self._key(split) not in self._log_probs}

    def cache_key(self, split: Split) -> object:
        """The same weights make another model under another config, which is among the adapter's assets."""
        return self._key(split), asdict(self.config.model), self.adapter.assets()

    def compute(self, model: nn.Module, batch: PairBatch) -> ExampleValues:
        return ExampleValues(batch["pairs"], answer_log_probs(self.adapter, model, batch))

    def keep(self, split: Split, values: Tensor) -> None:
        self._log_probs[self._key(split)] = values

    def note_weights(self, digest: str) -> None:
        # New adapters change nothing whatever was drawn for them, and the model under them has its own check.
        began_with_new_adapters = bool(self.config.model.lora_rank) and not self.config.init_from
        if self._was_stored and digest != self._weights_digest and not began_with_new_adapters:
            flag = "--init-from" if self.config.init_from else "--model.name"
            raise UsageError(
                f"{NEEDED}, but {self.config.init_from or self.config.model.name} no longer has those weights. "
                f"Restore them, or name a copy with {flag}."
            )
        self._weights_digest = digest

    # Going back to the weights that it came from

    def earlier_stage(self) -> str | Path | None:
        return self.config.init_from if self._was_stored else self.mode.stored

    def restore_weights(self, model: nn.Module, of_earlier_stage: dict[str, Tensor] | None) -> None:
        if of_earlier_stage is not None:
            self.load_weights(model, of_earlier_stage)
        elif self._was_stored and (not self.config.model.lora_rank or self.adapter.first_adapter):
            # A stored run is built without the weights that its own take the place of.
            as_at_the_start = type(self.adapter)(self.config, None, self.adapter.inputs)
            try:
                if as_at_the_start.first_adapter != self.adapter.first_adapter:
                    raise UsageError(f"{self.config.model.name} no longer has those weights. Restore them.")
                weights = as_at_the_start.build().state_dict()
            except UsageError as error:
                raise UsageError(f"{NEEDED}, but {error}") from None
            self.load_weights(model, weights)
