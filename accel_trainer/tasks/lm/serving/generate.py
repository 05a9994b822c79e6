"""`accel-trainer generate MODEL --data.path FILE --to OUT.jsonl`: the replies to a file of prompts."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from torch import nn

from accel_trainer import Generation, UsageError, parse_arguments
from accel_trainer.tasks.lm.config import TextConfig
from accel_trainer.tasks.lm.generation.engine import Prompt
from accel_trainer.tasks.lm.generation.sampling import Sampling
from accel_trainer.tasks.lm.readers.fields import find_key, require_object, with_numbers
from accel_trainer.tasks.lm.readers.prompts import prompt_in, rows_of
from accel_trainer.tasks.lm.readers.rows import Selection, Source
from accel_trainer.tasks.lm.readers.sources import open_sources
from accel_trainer.tasks.lm.serving.prompts import Prompter

SAMPLES_AT_A_TIME = 128  # For each process. A job that is killed loses no more.
MOST_SAMPLES = 10_000


@dataclass
class PromptsConfig:
    """How --data.path is read."""

    prompt_field: str | None = None
    """The field with the prompt, as a text or as messages. Default: the run's, or one of the usual names."""
    messages_field: str | None = None
    """The same, by the name that it has in training."""
    response_field: str | None = None
    """Taken as in training. Like every other field, it is kept and is not shown to the model."""
    split: str | None = None
    """Which split is answered, if there are several."""
    subset: str | None = None
    """The configuration of a hub data set."""
    format: Literal["auto", "text", "json", "csv"] = "auto"
    """auto goes by each file's suffix. In text, each line is a prompt."""
    encoding: str | None = None
    """The encoding of files that have no byte order mark. Default: UTF-8."""


@dataclass(kw_only=True)
class GenerateArguments(Sampling):
    """Write each row of --data.path to --to, with a list of replies as `generated`. The same command goes on.

    It also takes --precision, --device, --threads, --parallel, --model.base and --data.chat-template, as training does.
    """

    samples: int = 1
    """Replies for each row."""
    data: PromptsConfig = field(default_factory=PromptsConfig)


class PromptFile(Generation):
    def __init__(self, prompter: Prompter, path: str, argv: list[str]) -> None:
        arguments = parse_arguments(GenerateArguments, argv, "accel-trainer generate MODEL --data.path FILE --to OUT")
        arguments.check()
        if not 1 <= arguments.samples <= MOST_SAMPLES:
            raise UsageError(f"--samples {arguments.samples}: expected 1 to {MOST_SAMPLES:,}.")
        self.prompter = prompter
        self.arguments = arguments
        self.settings = asdict(arguments) | {"data.tokenizer": prompter.tokenizer.digest()}
        self.rows_at_a_time = max(1, SAMPLES_AT_A_TIME // arguments.samples)
        self._source = _open(path, arguments.data)

    def rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for where, row in rows_of(self._source):
            require_object(row, where)
            yield where, row

    def as_written(self, where: str, row: dict[str, Any]) -> dict[str, Any]:
        return with_numbers(row, where)

    def prepare(self, number: int, where: str, row: dict[str, Any]) -> Prompt:
        data = self.arguments.data
        trained = self.prompter.adapter.config.data
        of_the_run = trained.prompt_field or trained.messages_field or trained.text_field
        named = data.prompt_field or data.messages_field or (of_the_run and find_key(row, of_the_run))
        return Prompt(self.prompter.tokens_of(prompt_in(row, where, named), where), number)

    def generate(self, model: nn.Module, prepared: list[Prompt]) -> list[list[str]]:
        prompter = self.prompter
        written = prompter.engine(model).generate(prepared, self.arguments, self.arguments.samples)
        texts = []
        for prompt, samples in zip(prepared, written, strict=True):
            # Past its context a model has lost the start of the prompt, so a reply ends there.
            room = prompter.reply_context() + 1 - len(prompt.tokens) if prompter.gives_replies else None
            texts.append([prompter.text_of(tokens[:room]) for tokens in samples])
        return texts


def _open(path: str, asked: PromptsConfig) -> Source:
    # As a stream, the files are not read once more for a digest.
    config = TextConfig(subset=asked.subset, format=asked.format, encoding=asked.encoding, stream=True)
    sources = open_sources(path, "--data.path", config, Selection({"train": asked.split} if asked.split else {}))
    if asked.split:
        return sources["train"]
    if len(sources) > 1:
        raise UsageError(f"--data.path {path} has several splits. Name one file, or choose with --data.split.")
    return next(iter(sources.values()))
