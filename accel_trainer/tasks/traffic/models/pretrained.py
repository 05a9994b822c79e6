"""Chronos-2 (Ansari et al., 2025), through chronos-forecasting: as the model, or as a partner to average with."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from accel_trainer import UsageError, from_transformers, require_extra
from accel_trainer.hf.deferred import resolve_commit
from accel_trainer.hf.loading import require_all_weights
from accel_trainer.tasks.traffic.models.forecaster import Forecaster

FLAG = "The pretrained forecaster"
SERIES_AT_ONCE = 16  # All in one call attend to each other behind a mask, at a cost that grows with their square.
MOST_REMEMBERED = 2**26  # Numbers, of a partner's forecasts.


def pretrained_commit(name: str) -> str | None:
    require_extra(name, "chronos", "chronos")
    return resolve_commit(FLAG, name, revision=None)


class Pretrained(nn.Module):
    """It scales each series by itself, so it takes and gives raw readings."""

    def __init__(self, name: str, commit: str | None) -> None:
        super().__init__()
        require_extra(name, "chronos", "chronos")
        with from_transformers(FLAG, name, extra="chronos") as transformers:
            from chronos.chronos2.model import Chronos2Model

            settings, _ = transformers.PreTrainedConfig.get_config_dict(name, revision=commit)
            if settings and settings.get("architectures") != [Chronos2Model.__name__]:
                raise UsageError(
                    f"{name} is no Chronos-2 model, which is the kind that is taken. Try amazon/chronos-2."
                )
            options = {"revision": commit, "dtype": torch.float32, "output_loading_info": True, "use_safetensors": True}
            self.model, loading = Chronos2Model.from_pretrained(name, **options)
        require_all_weights(name, loading)
        self.levels: list[float] = list(self.model.chronos_config.quantiles)

    def forward(self, history: Tensor, holiday: Tensor | None, horizon: int) -> Tensor:
        """From a batch's `history` and `holiday` to (batch, horizon, sensors, channels, the model's own levels)."""
        settings = self.model.chronos_config
        patches = -(-horizon // settings.output_patch_size)
        if patches > settings.max_output_patches:
            most = settings.max_output_patches * settings.output_patch_size
            raise UsageError(
                f"--data.horizon {horizon}: this pretrained forecaster looks at most {most:,} steps ahead."
            )
        batch, _, sensors, channels = history.shape
        series = history.permute(0, 2, 3, 1).flatten(0, 2)
        holidays = None if holiday is None else holiday.repeat_interleave(sensors * channels, 0)
        parts = [slice(first, first + SERIES_AT_ONCE) for first in range(0, len(series), SERIES_AT_ONCE)]
        quantiles = torch.cat(
            [self._of_series(series[part], None if holidays is None else holidays[part], patches) for part in parts]
        )
        ahead = quantiles[..., :horizon].float().sort(1).values  # It does not promise that they never cross.
        return ahead.unflatten(0, (batch, sensors, channels)).permute(0, 4, 1, 2, 3)

    def _of_series(self, series: Tensor, holidays: Tensor | None, patches: int) -> Tensor:
        """(series, levels, steps ahead). The holidays join each one's group, as a series whose future is known."""
        if holidays is None:
            return self.model(series, num_output_patches=patches).quantile_preds
        past, ahead = holidays.tensor_split([series.shape[1]], 1)
        return self.model(
            torch.cat([series, past]),
            group_ids=torch.arange(len(series), device=series.device).repeat(2),
            future_covariates=torch.cat([torch.full_like(ahead, torch.nan), ahead]),
            num_output_patches=patches,
        ).quantile_preds[: len(series)]

    def at_levels(self, quantiles: Tensor, levels: Sequence[float]) -> Tensor:
        """Quantiles at other levels, on the straight line between the model's own."""
        if min(levels) < self.levels[0] or max(levels) > self.levels[-1]:
            raise UsageError(f"--model.quantiles: this forecaster gives {self.levels[0]:g} to {self.levels[-1]:g}.")
        places = np.interp(levels, self.levels, range(len(self.levels)))
        lines = [(int(place), int(np.ceil(place)), place % 1) for place in places]
        return torch.stack(
            [torch.lerp(quantiles[..., low], quantiles[..., high], share) for low, high, share in lines], -1
        )

    def mean_of(self, quantiles: Tensor) -> Tensor:
        """Each quantile stands for the levels that are nearest to it."""
        bounds = [0, *np.convolve(self.levels, [0.5, 0.5], "valid"), 1]
        return torch.stack(
            [share * each for share, each in zip(np.diff(bounds).tolist(), quantiles.unbind(-1), strict=True)]
        ).sum(0)


def unwrapped(model: nn.Module) -> Any:
    """The Pretrained within DDP's or the compiler's wrapper."""
    return next(module for module in model.modules() if isinstance(module, Pretrained))


class Partner:
    """A pretrained forecaster whose medians are averaged with a model's. It is neither trained nor saved."""

    def __init__(self, name: str, commit: str | None, horizon: int) -> None:
        self.name = name
        self.commit = commit
        self.horizon = horizon
        self._remembered: dict[bytes, Tensor] = {}  # Each validation asks for the same windows.

    @cached_property
    def model(self) -> Pretrained:
        with torch.random.fork_rng(devices=[]):
            return Pretrained(self.name, self.commit).eval()

    @torch.no_grad()
    def forecast(self, batch: dict[str, Tensor]) -> Tensor:
        """(batch, horizon, sensors, channels)"""
        history = batch["history"]
        key = hashlib.sha256(history.cpu().numpy().tobytes() + batch["time"].cpu().numpy().tobytes()).digest()
        if key in self._remembered:
            return self._remembered[key].to(history.device)
        model = self.model.to(history.device)
        medians = model.at_levels(model(history, batch.get("holiday"), self.horizon), [0.5])[..., 0]
        if len(self._remembered) * medians.numel() < MOST_REMEMBERED:
            self._remembered[key] = medians.cpu()
        return medians


@dataclass(frozen=True)
class Settings:
    """Its sizes are its makers'."""


def _built_by_the_task(*arguments: object) -> nn.Module:
    raise TypeError("A pretrained forecaster is built from its name, as Pretrained.")


FORECASTER = Forecaster(_built_by_the_task, Settings, treats_sensors_apart=True)
