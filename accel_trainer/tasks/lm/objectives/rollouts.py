"""The model's own replies to prompts, and the batches in which it is then trained on them."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from accel_trainer import Split, UsageError
from accel_trainer.tasks.lm.data.packing import IGNORED, Example, Segments, SequenceBatch, SharedPrompts
from accel_trainer.tasks.lm.data.prompt_rows import PromptBatch, PromptRow
from accel_trainer.tasks.lm.generation.engine import BATCH_TOKENS, Prompt
from accel_trainer.tasks.lm.generation.sampling import Sampling
from accel_trainer.tasks.lm.inputs import Inputs
from accel_trainer.tasks.lm.scoring.exact_match import reply_ends
from accel_trainer.tasks.lm.serving.prompts import Prompter

T = TypeVar("T")
Reply = tuple[int, ...]


@dataclass
class Group:
    """A prompt and the replies that were sampled for it. One that ended by itself has its end token last."""

    row: PromptRow
    replies: list[Reply]
    texts: list[str]
    cut_off: int  # How many reached --rollout.max-tokens.
    surprisal: float  # Summed over all their tokens.

    @property
    def tokens(self) -> int:
        return sum(map(len, self.replies))


class TrainedGroup(NamedTuple):
    """What is trained on of one group. A reply that was sampled several times is read once."""

    prompt: list[int]
    counts: Counter[Reply]
    advantages: dict[Reply, float]  # Summed over its copies.

    @classmethod
    def of(cls, group: Group, advantages: Sequence[float] | None = None) -> "TrainedGroup":
        summed = dict.fromkeys(group.replies, 0.0)
        for reply, advantage in zip(group.replies, advantages or (), strict=False):
            summed[reply] += advantage
        return cls(group.row.tokens, Counter(group.replies), summed)


class RolloutBatch(SequenceBatch):
    """Its examples are the distinct replies."""

    counts: Tensor  # (examples,): how often each was sampled.
    advantages: Tensor  # (examples,): summed over those times.
    sums: dict[str, float]  # What is logged, of all groups that were sampled, whether or not they are in here.
    reference: NotRequired[Tensor]  # (targets,): the log-probabilities under the model that the run began as.


class Rollouts:
    def __init__(self, inputs: Inputs, prompter: Prompter) -> None:
        self.inputs = inputs
        self.prompter = prompter
        self.config = self.inputs.config
        self._ends = reply_ends(self.inputs.tokenizer)
        if self.config.micro_batch_size == "auto" and self.inputs.data_kind == "prompts" and self.inputs.mode.training:
            raise UsageError(
                "--micro-batch-size auto cannot know how long the replies will grow. Give a number of prompts: "
                "`accel-trainer plan` shows the memory for the longest."
            )

    # Sampling

    def sample(self, model: nn.Module, rows: Sequence[PromptRow], samples: int, greedy: bool = False) -> list[Group]:
        settings = self.config.rollout
        engine = self.prompter.engine(model, further_stops=self._ends)
        prompts = [Prompt(row.tokens, row.seed) for row in rows]
        replies: list[list[list[int]]] = [[[] for _ in range(samples)] for _ in rows]
        surprisals = np.zeros((len(rows), samples))
        for step in engine.steps(
            prompts, Sampling(settings.max_tokens, 0 if greedy else settings.temperature), samples
        ):
            replies[step.prompt][step.sample].append(step.token)
            surprisals[step.prompt, step.sample] += step.surprisal

        groups = []
        for row, own, surprisal in zip(rows, replies, surprisals.sum(1).tolist(), strict=True):
            texts = [
                self.prompter.without_markers([token for token in reply if token not in engine.stop]) for reply in own
            ]
            cut_off = sum(reply[-1] not in engine.stop for reply in own)
            groups.append(Group(row, list(map(tuple, own)), texts, cut_off, surprisal))
        return groups

    def sample_together(self, model: nn.Module, batches: list[PromptBatch], samples: int) -> list[list[Group]]:
        """The groups of each batch. Generating keeps little for a token, so it takes all of an update's at once."""
        groups = self.sample(model, [row for batch in batches for row in batch.rows], samples)
        return split_like(groups, [batch.rows for batch in batches])

    def first_rows(self, count: int) -> list[PromptRow]:
        """The first validation prompts, or else training's."""
        datasets = self.inputs.splits.in_order
        dataset = datasets.get("val") or next(iter(datasets.values()))
        return [dataset.prompt(index, self.config.seed + index) for index in range(min(count, len(dataset)))]

    # Batches

    def batch(self, groups: list[TrainedGroup], sums: dict[str, float]) -> RolloutBatch:
        """With no groups it has one token that counts for nothing, since every process must take each pass."""
        filler = self.inputs.tokenizer.filler
        groups = groups or [TrainedGroup([filler], Counter({(filler,): 0}), {(filler,): 0.0})]
        longest = max(len(group.prompt) + len(reply) for group in groups for reply in group.counts)
        if all(adapter.may_share_prompts(longest) for adapter in self.inputs.adapters):
            laid_out = _with_shared_prompts(groups)
        else:
            examples = [_as_example(group.prompt, reply) for group in groups for reply in group.counts]
            laid_out = self.inputs.packer.sequences(examples)
        counts = [float(count) for group in groups for count in group.counts.values()]
        advantages = [group.advantages[reply] for group in groups for reply in group.counts]
        return {**laid_out, "counts": torch.tensor(counts), "advantages": torch.tensor(advantages), "sums": sums}

    # For `plan`

    @property
    def _longest_prompt(self) -> int:
        return max(self.inputs.description.longest_row(), 1)

    def largest_batch(self, split: Split, size: int) -> RolloutBatch:
        """A batch as if each of `size` prompts were the longest, and no reply ended by itself."""
        settings = self.config.rollout
        samples = settings.samples if split == "train" else settings.val_samples
        replies = [(sample % self.inputs.tokenizer.size,) * settings.max_tokens for sample in range(samples)]
        group = TrainedGroup([0] * self._longest_prompt, Counter(replies), dict.fromkeys(replies, 1.0))
        return self.batch([group] * size, {"tokens": size * samples * settings.max_tokens})

    def rehearse_sampling(self, prompts: int, samples: int) -> None:
        """A plan has no values to sample by. So this only takes the memory of the cache, for a moment."""
        of_a_group = self._longest_prompt + samples * self.config.rollout.max_tokens
        tokens = min(prompts * of_a_group, max(of_a_group, BATCH_TOKENS))
        torch.empty(tokens * self.inputs.adapter.cache_bytes_per_token(), dtype=torch.uint8)


def sums_of(groups: Sequence[Group]) -> dict[str, float]:
    return {
        "tokens": sum(group.tokens for group in groups),
        "replies": sum(len(group.replies) for group in groups),
        "cut_off": sum(group.cut_off for group in groups),
        "surprisal": sum(group.surprisal for group in groups),
    }


def metrics_of(sums: dict[str, float]) -> dict[str, float]:
    """`sums` are those of `sums_of`, or any multiple of them."""
    return {
        "entropy": ratio(sums["surprisal"], sums["tokens"]),
        "length": ratio(sums["tokens"], sums["replies"]),
        "cut_off": ratio(sums["cut_off"], sums["replies"]),
    }


def summed_by_name(all_sums: Sequence[dict[str, float]]) -> dict[str, float]:
    total: dict[str, float] = defaultdict(float)
    for sums in all_sums:
        for name, value in sums.items():
            total[name] += value
    return dict(total)


def split_like(items: Sequence[T], batches: Sequence[Sized]) -> list[list[T]]:
    """The items, shared out so that each batch gets as many as it is long."""
    remaining = iter(items)
    return [list(itertools.islice(remaining, len(batch))) for batch in batches]


def on_device_of(model: nn.Module, value: Any) -> Any:
    """A batch, or any part of one, on the device that the model computes on."""
    if isinstance(value, dict):
        return {name: on_device_of(model, each) for name, each in value.items()}
    if isinstance(value, list):
        return [on_device_of(model, each) for each in value]
    return value.to(next(model.parameters()).device, non_blocking=True) if isinstance(value, Tensor) else value


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else float("nan")


def _as_example(prompt: list[int], reply: Reply) -> Example:
    tokens = np.array([*prompt, *reply])
    return Example(tokens, np.arange(len(tokens)) >= len(prompt))


def _with_shared_prompts(groups: list[TrainedGroup]) -> SequenceBatch:
    """One row, with each prompt and then its replies. A prompt's last token opens each reply, as it predicts that."""
    inputs: list[int] = []
    targets: list[int] = []
    positions: list[int] = []
    prompts: list[_Segment] = []
    replies: list[_Segment] = []
    for group in groups:
        *shared, last = group.prompt
        of_prompt = range(len(inputs), len(inputs) + len(shared))
        prompts.append(_Segment(range(0), of_prompt))
        inputs += shared
        targets += [IGNORED] * len(shared)
        positions += range(len(shared))
        for reply in group.counts:
            replies.append(_Segment(of_prompt, range(len(inputs), len(inputs) + len(reply))))
            inputs += [last, *reply[:-1]]
            targets += reply
            positions += range(len(shared), len(shared) + len(reply))

    lengths = torch.tensor([len(reply.own) for reply in replies])
    return {
        "input_ids": torch.tensor([inputs]),
        "targets": torch.tensor([targets]),
        "position_ids": torch.tensor([positions]),
        "scored": torch.tensor([place for reply in replies for place in reply.own]),
        "owners": torch.tensor([number for number, reply in enumerate(replies) for _ in reply.own]),
        "lengths": lengths,
        "shared_prompts": _attention_layout([[each for each in prompts if each.own], replies]),
    }


class _Segment(NamedTuple):
    past: range  # The places of the tokens that it follows.
    own: range


def _attention_layout(kinds: list[list[_Segment]]) -> SharedPrompts:
    """Segments of one kind attend in one call."""
    all_segments = []
    places: dict[int, int] = {}
    first = 0
    for segments in filter(None, kinds):
        queries = _padded([list(segment.own) for segment in segments])
        keys = _padded([[*segment.past, *segment.own] for segment in segments])
        all_segments.append(Segments(queries=queries, keys=keys, past=torch.tensor([len(s.past) for s in segments])))
        for segment in segments:
            places |= zip(segment.own, itertools.count(first), strict=False)
            first += queries.shape[1]
    return {"segments": all_segments, "places": torch.tensor([places[place] for place in range(len(places))])}


def _padded(rows: list[list[int]]) -> Tensor:
    longest = max(map(len, rows))
    return torch.tensor([row + row[-1:] * (longest - len(row)) for row in rows])
