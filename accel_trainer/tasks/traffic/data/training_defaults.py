"""The defaults of training that follow from the data. A published protocol has fixed ones."""

from dataclasses import dataclass

from accel_trainer.tasks.traffic.config import TrafficConfig
from accel_trainer.tasks.traffic.data.network import Network
from accel_trainer.tasks.traffic.data.windows import Variation
from accel_trainer.tasks.traffic.models import is_pretrained
from accel_trainer.tasks.traffic.models.forecaster import Forecaster

#: A training example has up to this many (window, sensor) pairs, as long as that leaves so many examples.
PAIRS_PER_EXAMPLE = 6
LEAST_EXAMPLES = 2000
LEAST_WEIGHT_DECAY = 0.06
SHORTEST_MEMORY = 60  # Updates.
USUAL_HORIZON = 12


@dataclass(frozen=True)
class TrainingDefaults:
    config: TrafficConfig
    forecaster: Forecaster
    network: Network
    training_windows: int

    def variation(self) -> Variation:
        data = self.config.data
        if is_pretrained(self.config.model.name):
            return Variation(takes_one_sensor=True)
        samples_pairs = data.sampling == "pairs" or (data.sampling == "auto" and self.forecaster.treats_sensors_apart)
        return Variation(
            pair_seed=self.config.seed if samples_pairs else None,
            jitter=data.gain_jitter or self._drift(),
            gap_rate=0.0 if self.network.features.published else data.simulated_gaps,
            windows_per_example=self._windows_per_example(),
        )

    def _drift(self) -> float:
        """Levels move away from the usual week as time passes. Counts do so more than speeds, which vary less."""
        if not self.network.features.departures or self.network.features.recent_days:  # Which follow the level.
            return 0.0
        channel = self.config.data.output_channels[0]
        std = self.network.scaler.std[channel]
        mean = abs(self.network.scaler.mean[channel])
        return self.config.data.simulated_drift * std / max(mean, std)

    def _windows_per_example(self) -> int:
        """With few sensors, a batch of single windows would give a noisy gradient, and take hardly less time."""
        if not self._is_refined():
            return 1
        wanted = PAIRS_PER_EXAMPLE // len(self.network.sensors)
        return max(1, min(wanted, self.training_windows // LEAST_EXAMPLES))

    def lr(self) -> float:
        return self.config.usual_lr(is_refined=self._is_refined())

    def weight_decay(self) -> float:
        """Weights forget over about an epoch. A short series is seen many times, and would be learnt by heart."""
        if not self._is_refined():
            return LEAST_WEIGHT_DECAY
        examples = self.training_windows / self._windows_per_example()
        updates = max(examples / self.config.batch_size, SHORTEST_MEMORY)
        if self.network.features.recent_days:  # Long windows overlap so much that an epoch holds each reading often.
            updates = max(updates * min(1, USUAL_HORIZON / self.config.data.horizon), SHORTEST_MEMORY / 2)
        lr = max(self.config.optim.lr or 0, self.lr())  # A low one is meant to change the weights little.
        return max(LEAST_WEIGHT_DECAY, 1 / (updates * lr))

    def _is_refined(self) -> bool:
        """Whether this is a model and a protocol that these defaults were tuned for."""
        return self.forecaster.refined_by_default and not self.network.features.published
