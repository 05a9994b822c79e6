"""How chats fare on the real templates that the trl package ships, and what rendering costs.

    python benchmarks/lm_templates.py [--differences] [--no-speed]

The chats are synthetic. A template's `_training` twin marks the assistant's spans, and is the independent reference.
"""

import argparse
import importlib.util
import random
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from accel_trainer import UsageError
from accel_trainer.tasks.lm.chat.chat import Chat
from accel_trainer.tasks.lm.chat.dialect import learn_dialect
from accel_trainer.tasks.lm.chat.jinja import JinjaTemplate
from accel_trainer.tasks.lm.chat.renderer import Rendered
from accel_trainer.tasks.lm.chat.template import ChatTemplate
from accel_trainer.tasks.lm.chat.turns import Span

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
CITY = {"type": "string", "description": "Where."}
DAYS = {"type": "integer", "description": "How far ahead."}
PARAMETERS = {"type": "object", "properties": {"city": CITY, "days": DAYS}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "TOOL_0", "parameters": PARAMETERS}}]


def says(role: str, content: str, **more: Any) -> Any:
    return {"role": role, "content": content, **more}


def calls(*cities: str, content: str = "") -> Any:
    functions = [{"name": "forecast", "arguments": {"city": city, "days": 3}} for city in cities]
    return says("assistant", content, tool_calls=[{"type": "function", "function": each} for each in functions])


def chat_of(*messages: Any, **more: Any) -> Chat:
    trained = frozenset(index for index, message in enumerate(messages) if index and message["role"] == "assistant")
    return Chat(list(messages), trained, **more)


ASK, ASK_AGAIN = says("user", "USER_1"), says("user", "USER_2")
REPLY, REPLY_AGAIN = says("assistant", "REPLY_1"), says("assistant", "REPLY_2")
RESULT, SECOND_RESULT = says("tool", "RESULT_1"), says("tool", "RESULT_2")
CHATS = {
    "one turn": chat_of(ASK, REPLY),
    "several turns": chat_of(ASK, REPLY, ASK_AGAIN, REPLY_AGAIN),
    "system text": chat_of(says("system", "SYSTEM_1"), ASK, REPLY, ASK_AGAIN, REPLY_AGAIN),
    "reasoning field": chat_of(ASK, says("assistant", "REPLY_1", reasoning_content="THOUGHT_1")),
    "inline reasoning": chat_of(ASK, says("assistant", "<think>\nTHOUGHT_1\n</think>\n\nREPLY_1")),
    "reasoning in two turns": chat_of(
        ASK,
        says("assistant", "REPLY_1", reasoning_content="THOUGHT_1"),
        ASK_AGAIN,
        says("assistant", "REPLY_2", reasoning_content="THOUGHT_2"),
    ),
    "ends in a call": chat_of(ASK, calls("CALL_1"), tools=TOOLS),
    "call and result": chat_of(ASK, calls("CALL_1"), RESULT, REPLY, ASK_AGAIN, REPLY_AGAIN, tools=TOOLS),
    "text beside a call": chat_of(ASK, calls("CALL_1", content="BESIDE_1"), RESULT, REPLY, tools=TOOLS),
    "parallel calls": chat_of(ASK, calls("CALL_1", "CALL_2"), RESULT, SECOND_RESULT, REPLY, tools=TOOLS),
}


def trl_sources() -> dict[str, str]:
    """Read without importing trl, which takes seconds."""
    package = importlib.util.find_spec("trl")
    assert package is not None and package.origin is not None, "This needs the trl package."
    paths = sorted((Path(package.origin).parent / "chat_templates").glob("*.jinja"))
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


def twin_spans(source: str, twin: str, chat: Chat, text: str) -> list[Span] | None:
    """What the twin marks, less the whitespace at each end. None if it writes another text."""
    request = learn_dialect(JinjaTemplate(source, SPECIAL_TOKENS, date.today())).adapt(chat)
    try:
        texts, spans = render_jinja_template(
            [request.messages],
            tools=chat.tools or None,
            chat_template=twin,
            return_assistant_tokens_mask=True,
            **SPECIAL_TOKENS,
        )
    except Exception:
        return None
    if texts[0] != text:
        return None
    return [Span(start, start + len(text[start:stop].rstrip())) for start, stop in spans[0]]


def differences(rendered: Rendered, marked: list[Span]) -> list[tuple[str, str]]:
    """Each stretch of text that only one of the two trains on, and which."""
    ours = {position for span in rendered.spans for position in range(*span)}
    theirs = {position for span in marked for position in range(*span)}
    found = []
    for side, positions in (("ours", ours - theirs), ("twin", theirs - ours)):
        only = "".join(letter if place in positions else "\0" for place, letter in enumerate(rendered.text))
        found += [(side, stretch) for stretch in only.split("\0") if stretch]
    return found


def cause_of(error: UsageError) -> str:
    return re.split(r"\. (?:Give another|It takes)", str(error).removeprefix("chat: "))[0]


def print_counts(show_differences: bool) -> None:
    sources = trl_sources()
    names = [name for name in sources if not name.endswith("_training")]
    columns = ["Trained", "With a warning", "Refused", "Twin has the same text", "and the same spans"]
    reasons: Counter[tuple[str, str]] = Counter()
    differing: dict[tuple[str, str], set[str]] = {}
    counts: Counter[tuple[str, str]] = Counter()
    for name in names:
        template = ChatTemplate(sources[name], SPECIAL_TOKENS, date.today())
        twin = sources.get(f"{name}_training")
        for kind, chat in CHATS.items():
            try:
                rendered = template.render(chat, "chat")
            except UsageError as error:
                counts[kind, "Refused"] += 1
                reasons[kind, f"refused: {cause_of(error)}"] += 1
                continue
            counts[kind, "With a warning" if rendered.losses else "Trained"] += 1
            reasons.update((kind, f"warning: rows {loss}") for loss in rendered.losses)
            if twin and (marked := twin_spans(sources[name], twin, chat, rendered.text)) is not None:
                found = differences(rendered, marked)
                counts[kind, "Twin has the same text"] += 1
                counts[kind, "and the same spans"] += not found
                for difference in found:
                    differing.setdefault(difference, set()).add(name)

    print(f"{len(names)} templates\n\n| Chat | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for kind in CHATS:
        print(f"| {kind} | {' | '.join(str(counts[kind, column]) for column in columns)} |")
    print()
    for (kind, reason), count in sorted(reasons.items()):
        print(f"{kind}: {count} {reason}")
    if show_differences:
        for (side, stretch), where in sorted(differing.items()):
            print(f"only {side}: {stretch!r} in {', '.join(sorted(where))}")


def synthetic_chats(count: int, turns: range, with_tools: bool) -> list[Chat]:
    generator = random.Random(0)

    def words() -> str:
        return " ".join(generator.choices(["red", "plum", "seven", "river,", "of", '"it"', "ends.\n\nThe"], k=60))

    chats = []
    for number in range(count):
        messages = []
        for _ in range(generator.choice(turns)):
            messages.append(says("user", words()))
            if with_tools and generator.random() < 0.5:
                messages += [calls(f"city {number}"), says("tool", words())]
            messages.append(says("assistant", words()))
        chat = chat_of(*messages)
        if with_tools:  # Each chat has tools of its own, as in most sets.
            function = {"name": "forecast", "description": words(), "parameters": PARAMETERS}
            chat = replace(chat, tools=[{"type": "function", "function": function}])
        chats.append(chat)
    return chats


def cpu_seconds(render: Callable[[Chat], object], chats: list[Chat]) -> float:
    began = time.process_time()
    for chat in chats:
        render(chat)
    return time.process_time() - began


def relative_cost(source: str, chats: list[Chat], repeats: int = 3) -> float:
    """Our CPU time, with caches that start empty, over that of one render by transformers."""

    def render_once(chat: Chat) -> object:
        return render_jinja_template([chat.messages], tools=chat.tools or None, chat_template=source, **SPECIAL_TOKENS)

    ours, theirs = [], []
    for _ in range(repeats):
        template = ChatTemplate(source, SPECIAL_TOKENS, date.today())
        ours.append(cpu_seconds(partial(template.render, where="chat"), chats))
        theirs.append(cpu_seconds(render_once, chats))
    return min(ours) / min(theirs)


def print_speed() -> None:
    sources = trl_sources()
    names = ["qwen2_5", "qwen3", "llama3_1", "gptoss"]
    loads = {
        "1 to 6 turns": synthetic_chats(1000, range(1, 7), with_tools=False),
        "1 to 6 turns, with tools": synthetic_chats(500, range(1, 7), with_tools=True),
        "100 to 400 turns": synthetic_chats(10, range(100, 401), with_tools=False),
    }
    print(f"\n| CPU time, in plain renders | {' | '.join(names)} |\n|---|{'---|' * len(names)}")
    for label, chats in loads.items():
        print(f"| {label} | {' | '.join(f'{relative_cost(sources[name], chats):.1f}' for name in names)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--differences", action="store_true", help="list the text on which we and a twin differ")
    parser.add_argument("--no-speed", action="store_true")
    arguments = parser.parse_args()
    print_counts(arguments.differences)
    if not arguments.no_speed:
        print_speed()
