"""`accel-trainer predict RUN [PROMPT]`: continuing a prompt, or chatting."""

import io
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import nn
from tyro.conf import FlagCreatePairsOff, Positional

from accel_trainer import UsageError, parse_arguments, printable, read_text, user_path
from accel_trainer.tasks.lm.chat.chat import INSTRUCTING_ROLES, Chat, Message
from accel_trainer.tasks.lm.generation.sampling import Sampling
from accel_trainer.tasks.lm.readers.messages import read_messages
from accel_trainer.tasks.lm.readers.rows import format_of
from accel_trainer.tasks.lm.serving.prompts import Prompter

log = logging.getLogger(__name__)

INVITATION = "> "


@dataclass(kw_only=True)
class PredictArguments(Sampling):
    """Continue a prompt, or chat."""

    prompt: Positional[str | None] = None
    """It is put into the form that the model was trained on. Without one, each line of input is a turn."""
    system: str | None = None
    """A system prompt, for a model that takes chats."""
    history: str | None = None
    """A JSON file with the messages so far, likewise."""
    reply_only: FlagCreatePairsOff[bool] = False
    """Leave the prompt and the special tokens out of what is printed, as a chat always does."""

    @property
    def is_a_chat(self) -> bool:
        return self.prompt is None or self.system is not None or self.history is not None


def answer(model: nn.Module, prompter: Prompter, given: Any, options: dict[str, Any]) -> str | list[str]:
    """The reply to a text or to messages, or a list of replies to a list of those.

    A model of running text gives the prompt with its continuation.
    """
    known = [field.name for field in fields(Sampling)]
    if unknown := options.keys() - known:
        raise UsageError(f"`predict` has no option {min(unknown)}. It takes {', '.join(known)}.")
    sampling = Sampling(**options)
    sampling.check()
    are_several = isinstance(given, list | tuple) and all(isinstance(each, str | list) for each in given)
    prompts = []
    for each in given if are_several else [given]:
        messages = [prompter.message("user", each)] if isinstance(each, str) else read_messages(each, "The input")
        prompts.append(prompter.form.prompt_tokens(Chat(messages)))
    if prompter.gives_replies:
        texts = prompter.replies(model, prompts, sampling)
    else:
        texts = prompter.continued(model, prompts, sampling)
    return texts if are_several else texts[0]


def print_continuation(model: nn.Module, prompter: Prompter, argv: list[str]) -> None:
    arguments = parse_arguments(PredictArguments, argv, "accel-trainer predict RUN")
    arguments.check()
    _refuse_a_file(arguments.prompt or "")
    for flag, text in (("--system", arguments.system), ("--history", arguments.history)):
        if text is not None and not prompter.form.takes_chats:
            raise UsageError(f"{flag} is for a model that was trained on chats, and this one was not. Leave it out.")

    prompts = _input_lines() if arguments.prompt is None else iter([arguments.prompt])
    if prompter.form.takes_chats and (arguments.is_a_chat or arguments.reply_only):
        answered = _chat(model, prompter, arguments, prompts)
    else:
        answered = _continue_each(model, prompter, arguments, prompts)
    if not answered and not _is_on_a_terminal():
        raise UsageError("There is no prompt. Give one after RUN, pipe some in, or chat on a terminal.")


def _refuse_a_file(prompt: str) -> None:
    """A word such as `data` is a prompt, though a file may have that name too."""
    is_one_word = len(prompt.split()) == 1
    names_rows = format_of(Path(prompt)) != "text"
    exists = os.path.isfile(user_path(prompt))  # noqa: PTH113 (Path's own raises for a name that is too long)
    if (names_rows and is_one_word) or (exists and Path(prompt).suffix):
        raise UsageError(
            f"`predict` takes one prompt, and {prompt} is the name of a file. To answer each of its rows, use "
            "`accel-trainer generate RUN --data.path FILE --to OUT.jsonl`."
        )


def _continue_each(model: nn.Module, prompter: Prompter, arguments: PredictArguments, prompts: Iterator[str]) -> int:
    """Print the continuation of each prompt, and return how many there were."""
    count = 0
    for prompt in prompts:
        tokens = prompter.encode(prompt)
        if arguments.reply_only:
            text = "".join(prompter.reply_in_pieces(model, tokens, arguments))
        else:
            (text,) = prompter.continued(model, [tokens], arguments)
        print(printable(text), flush=True)
        count += 1
    return count


def _chat(model: nn.Module, prompter: Prompter, arguments: PredictArguments, prompts: Iterator[str]) -> int:
    """Print a reply to each prompt, as turns of one chat, and return the number of replies."""
    conversation = _Conversation(model, prompter, arguments, _opening_messages(arguments, prompter))
    if arguments.prompt is None and conversation.awaits_reply:
        conversation.print_reply()
    for prompt in prompts:
        conversation.messages.append(prompter.message("user", prompt))
        conversation.print_reply()
    return conversation.replies


def _opening_messages(arguments: PredictArguments, prompter: Prompter) -> list[Message]:
    history = [] if arguments.history is None else _read_history(user_path(arguments.history))
    if arguments.system is None:
        return history
    if any(message["role"] in INSTRUCTING_ROLES for message in history):
        raise UsageError(f"--history {arguments.history} has a system prompt already. Leave out --system.")
    return [prompter.message("system", arguments.system), *history]


def _read_history(path: Path) -> list[Message]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--history {path} is not valid JSON ({error}). Give a list of messages.") from None
    return read_messages(value, f"--history {path}")


@dataclass
class _Conversation:
    model: nn.Module
    prompter: Prompter
    sampling: Sampling
    messages: list[Message]
    replies: int = 0

    @property
    def awaits_reply(self) -> bool:
        return bool(self.messages) and self.messages[-1]["role"] not in ("assistant", *INSTRUCTING_ROLES)

    def print_reply(self) -> None:
        prompt = self._prompt_that_fits()
        if self.replies == 0:
            self._warn_if_instructions_are_dropped(prompt)
        reply = ""
        for piece in self.prompter.reply_in_pieces(self.model, prompt, self.sampling):
            print(printable(piece), end="", flush=True)
            reply += piece
        print(flush=True)
        self.messages.append({"role": "assistant", "content": reply})
        self.replies += 1

    def _prompt_that_fits(self) -> list[int]:
        """Whole exchanges are forgotten, the oldest first, so that the system prompt and the markers stay."""
        context = self.prompter.reply_context()
        room_for_reply = min(self.sampling.max_tokens, context // 2)
        known = len(self.messages)
        prompt = self.prompter.form.prompt_tokens(Chat(self.messages))
        while len(prompt) + room_for_reply > context and len(turns := self._user_turns()) > 1:
            del self.messages[turns[0] : turns[1]]
            prompt = self.prompter.form.prompt_tokens(Chat(self.messages))
        if forgotten := known - len(self.messages):
            log.warning("The oldest %d messages are forgotten, to fit the model's %d tokens.", forgotten, context)
        if len(prompt) > context:
            log.warning("The prompt has %d tokens, of which the model sees the last %d.", len(prompt), context)
        return prompt

    def _user_turns(self) -> list[int]:
        return [index for index, message in enumerate(self.messages) if message["role"] == "user"]

    def _warn_if_instructions_are_dropped(self, prompt: list[int]) -> None:
        """Tried with other instructions, since a template may supply its own where there are none."""
        altered = [message.copy() for message in self.messages]
        instructions = [message for message in altered if message["role"] in INSTRUCTING_ROLES]
        for message in instructions:
            message["content"] += " And more."
        if instructions and self.prompter.form.prompt_tokens(Chat(altered)) == prompt:
            log.warning("The chat template leaves out the system prompt. Put its text in your message.")


def _is_on_a_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _input_lines() -> Iterator[str]:
    """The lines that are not blank, each read when the one before has been answered."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # As in a prompt on the command line.
    lines = _typed_lines() if _is_on_a_terminal() else sys.stdin or ()
    for line in lines:
        if line.strip():
            yield line.rstrip("\r\n")


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import_module("readline")  # Gives `input` line editing, where Python has it.
    print("Type a message and press Enter. Ctrl-D ends.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input(INVITATION)
    print()
