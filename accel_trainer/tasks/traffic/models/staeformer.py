"""STAEformer (Liu et al., 2023): a transformer over time and then over sensors, with a free embedding of each pair."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_trainer.tasks.traffic.models.forecaster import Forecaster, Shape
from accel_trainer.tasks.traffic.series import DAYS_PER_WEEK


@dataclass(frozen=True, kw_only=True)
class Settings:
    width: int = 24  # Of the embeddings of the readings, the time of day and the weekday.
    node_dim: int = 80  # Of the free embedding.
    layers: int = 3  # Over time, and as many over sensors.
    heads: int = 4
    mlp_width: int = 256
    dropout: float


class Block(nn.Module):
    """Post-norm, with dropout on the two residual branches alone."""

    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__()
        self.heads = settings.heads if width % settings.heads == 0 else 1
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attended = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, settings.mlp_width), nn.ReLU(), nn.Linear(settings.mlp_width, width))
        self.mlp_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor) -> Tensor:
        """The input and the output are both (batch, sequences, length, width)."""
        by_head = self.query_key_value(x.flatten(0, 1)).unflatten(2, (3, self.heads, -1))
        query, key, value = by_head.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(x.shape)
        x = self.attention_norm(x + self.dropout(self.attended(mixed)))
        return self.mlp_norm(x + self.dropout(self.mlp(x)))


class StaeFormer(nn.Module):
    def __init__(self, settings: Settings, shape: Shape, graph: Tensor | None) -> None:
        super().__init__()
        self.shape = shape
        self.reading = nn.Linear(shape.input_channels + 2, settings.width)
        self.slot = nn.Embedding(shape.slots_per_day, settings.width)
        self.weekday = nn.Embedding(DAYS_PER_WEEK, settings.width)
        self.adaptive = nn.Parameter(torch.empty(shape.input_length, shape.sensors, settings.node_dim))
        nn.init.xavier_uniform_(self.adaptive)

        width = 3 * settings.width + settings.node_dim
        self.over_time = nn.ModuleList(Block(width, settings) for _ in range(settings.layers))
        self.over_sensors = nn.ModuleList(Block(width, settings) for _ in range(settings.layers))
        self.head = nn.Linear(shape.input_length * width, shape.outputs)

    def forward(self, inputs: Tensor, time_of_day: Tensor, weekday: Tensor) -> Tensor:
        embeddings = [
            self.reading(torch.cat([inputs, time_of_day[..., None], weekday[..., None]], 3)),
            self.slot(self.shape.slot(time_of_day)),
            self.weekday(weekday),
            self.adaptive.expand(len(inputs), -1, -1, -1),
        ]
        x = torch.cat(embeddings, 3).transpose(1, 2)
        for block in self.over_time:
            x = block(x)
        x = x.transpose(1, 2)
        for block in self.over_sensors:
            x = block(x)
        return self.shape.as_forecast(self.head(x.transpose(1, 2).flatten(2)))


FORECASTER = Forecaster(StaeFormer, Settings)
