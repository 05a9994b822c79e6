"""Rendering chats with one template: the real text, the trained turns, and what the template left out."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from accel_trainer.tasks.lm.chat import trials
from accel_trainer.tasks.lm.chat.chat import INSTRUCTING_ROLES, Chat, Message
from accel_trainer.tasks.lm.chat.dialect import learn_dialect
from accel_trainer.tasks.lm.chat.jinja import REMEDY, JinjaTemplate, Refusal, Request, TemplateFailure
from accel_trainer.tasks.lm.chat.markers import Markers
from accel_trainer.tasks.lm.chat.skeleton import SLOT, Kind, Skeleton, has_words_of, is_written, tag_pattern
from accel_trainer.tasks.lm.chat.turns import Mismatch, Outline, Span, Turn, TurnPlaces, find_turns, without_blanks

# Causes to refuse a chat.
NO_CALLS = f"the chat template cannot write tool calls. {REMEDY}"
NO_RESULTS = f"the chat template cannot write the results of tool calls. {REMEDY}"

# What a template left out of a chat. Each completes "3 row(s) ...".
LOST_REASONING = "have reasoning that the chat template leaves out"
LOST_EARLIER_REASONING = "have reasoning in earlier turns, which the chat template leaves out"
LOST_SYSTEM = "have system text that the chat template leaves out"
LOST_TOOLS = "have tool definitions that the chat template leaves out"
LOST_BESIDE_CALL = "have text beside a tool call, which the chat template leaves out"
LOST_PART_OF_REPLY = "have a reply of which the chat template leaves out a part"
REWRITTEN = "have text that the chat template rewrites"
NO_END = "have a reply that the chat template ends with no marker, so that the model does not learn to stop"

#: Layouts are forgotten when their skeletons have this many characters together.
CACHED_CHARACTERS = 1_000_000
CACHED_OPTIONS = 64


class Rendered(NamedTuple):
    text: str
    spans: list[Span]  # What is trained on, in order: each trained turn with the marker that ends it.
    #: What the template left out. Each completes "3 row(s) ...", and is the same for every row with that loss.
    losses: list[str]


class Renderer:
    def __init__(self, writer: JinjaTemplate) -> None:
        self._writer = writer
        self._dialect = learn_dialect(writer)
        self._tags = tag_pattern(writer.sought_tags())
        self._markers: dict[str, Markers] = {}
        self._layouts: dict[str, TurnPlaces] = {}
        self._cached_characters = 0

    def render(self, chat: Chat) -> Rendered:
        request = self._dialect.adapt(chat)
        text = self._write(request)
        skeleton = Skeleton(request, self._tags)
        try:
            layout = self._cached_layout(request, skeleton, chat.trained)
            alignment = layout.outline.align(text, skeleton.texts)
        except (Mismatch, TemplateFailure):
            return self._render_by_prefixes(request, text, skeleton, chat.trained)
        spans = layout.spans(alignment)
        if layout.ending:
            text += layout.ending
            spans[-1] = Span(spans[-1].start, len(text))
        rewritten = [REWRITTEN] if alignment.is_rewritten else []
        return Rendered(text, spans, layout.losses + rewritten)

    def prompt(self, chat: Chat) -> str:
        request = self._dialect.adapt(chat)
        self._check_tool_support(request)
        return self._write(request, to_be_answered=True)

    def markers(self, options: Mapping[str, Any]) -> Markers:
        key = repr(options)
        if key not in self._markers:
            if len(self._markers) >= CACHED_OPTIONS:
                self._markers.clear()
            self._markers[key] = Markers(self._writer, self._dialect, options)
        return self._markers[key]

    def _write(self, request: Request, to_be_answered: bool = False) -> str:
        try:
            return self._writer.write(request, to_be_answered)
        except TemplateFailure as failure:
            # What a template says is often not the cause: "roles must alternate", of a tool's result.
            self._check_tool_support(request)
            cause = str(failure).rstrip(".!")
            others = [message for message in request.messages if message["role"] not in INSTRUCTING_ROLES]
            if self._writer.attempt(request._replace(messages=others), to_be_answered):
                raise Refusal(
                    f"{cause}. It takes them without the system text, so move that into a user's message. "
                    f"Or keep it, and change the template. {REMEDY}"
                ) from None
            raise Refusal(f"{cause}. {REMEDY}") from None

    def _check_tool_support(self, request: Request) -> None:
        if any("tool_calls" in message for message in request.messages) and not self._writes_calls:
            raise Refusal(NO_CALLS)
        if any(message["role"] == "tool" for message in request.messages) and not self._writes_results:
            raise Refusal(NO_RESULTS)

    @cached_property
    def _writes_calls(self) -> bool:
        return trials.VALUE in self._try_with_tools([trials.ASK, trials.CALL])

    @cached_property
    def _writes_results(self) -> bool:
        return trials.OUTPUT in self._try_with_tools([trials.ASK, trials.CALL, trials.RESULT])

    @cached_property
    def _writes_tools(self) -> bool:
        return trials.FUNCTION in self._try_with_tools([trials.ASK])

    def _try_with_tools(self, messages: list[Message]) -> str:
        return self._writer.attempt(self._dialect.adapt(Chat(messages, tools=trials.TOOLS)))

    def _cached_layout(self, request: Request, skeleton: Skeleton, trained: frozenset[int]) -> TurnPlaces:
        key = repr((*skeleton.request, trained))
        if key not in self._layouts:
            layout = self._layout(request, skeleton, trained)
            if self._cached_characters > CACHED_CHARACTERS:
                self._layouts.clear()
                self._cached_characters = 0
            self._layouts[key] = layout
            self._cached_characters += len(key) + sum(map(len, layout.outline.literals))
        return self._layouts[key]

    def _layout(self, request: Request, skeleton: Skeleton, trained: frozenset[int]) -> TurnPlaces:
        if SLOT.search(repr((request.tools, request.options))):  # It would be taken for a message's.
            raise Mismatch
        markers = self.markers(request.options)
        written = self._writer.write(skeleton.request)
        outline = Outline(written, len(skeleton.slots))
        lost = _find_losses(skeleton, set(outline.slots), trained) + self._lost_tools(request, written)
        if not markers.lead("user").strip():  # Only whitespace parts a question from its answer.
            raise Mismatch

        # A blank message has no slot by which to find it, so turns are found in a chat in which it has one.
        marked, marked_text, marked_outline = skeleton, written, outline
        if skeleton.blanks:
            marked = Skeleton(request, self._tags, mark_blanks=True)
            marked_text = self._writer.write(marked.request)
            marked_outline = Outline(marked_text, len(skeleton.slots))
            if marked_outline.slots != outline.slots:
                raise Mismatch
        turns = _trained_turns(find_turns(marked_text, marked, markers), trained)

        places = []
        for turn in turns:
            start = marked_outline.place(turn.start)
            stop = marked_outline.place(turn.stop)
            if skeleton.blanks:
                start = without_blanks(start, marked_outline, outline, markers)
                stop = without_blanks(stop, marked_outline, outline, markers)
            if start == stop and turn.is_ended:
                raise _reply_is_lost(turn.message)
            places.append((start, stop))
        if turns and not any(markers.reply):
            lost.append(NO_END)
        return TurnPlaces(outline, places, _ending(request, turns, markers), lost)

    def _lost_tools(self, request: Request, written: str) -> list[str]:
        names = [tool.get("function", tool).get("name", "") for tool in request.tools]
        if names and not (self._writes_tools and all(name in written for name in names)):
            return [LOST_TOOLS]
        return []

    def _render_by_prefixes(self, request: Request, text: str, skeleton: Skeleton, trained: frozenset[int]) -> Rendered:
        """Render for a template whose own text depends on the words of a chat. It takes two renders for each turn."""
        spans = []
        for index in sorted(trained):
            before = self._write(request._replace(messages=request.messages[:index]), to_be_answered=True)
            through = self._write(request._replace(messages=request.messages[: index + 1])).rstrip()
            if not through.startswith(before.rstrip()) or not text.startswith(through):
                raise Refusal(f"the chat template rewrites message {index + 1}, so that it cannot be found. {REMEDY}")
            spans.append(Span(min(len(before), len(through)), len(through)))
        written = {number for number, wanted in enumerate(skeleton.texts) if is_written(wanted, text)}
        others = set(range(len(skeleton.texts))) - written
        rewritten = {number for number in others if has_words_of(skeleton.texts[number], text)}
        lost = _find_losses(skeleton, written | rewritten, trained) + self._lost_tools(request, text)
        return Rendered(text, spans, [*lost, REWRITTEN] if rewritten else lost)


def _trained_turns(turns: list[Turn], trained: frozenset[int]) -> list[Turn]:
    if missing := trained - {turn.message for turn in turns}:
        raise _reply_is_lost(min(missing))
    return [turn for turn in turns if turn.message in trained]


def _ending(request: Request, turns: list[Turn], markers: Markers) -> str:
    """The marker with which the model would stop, if the chat ends in a trained turn that the template leaves open."""
    if not turns or turns[-1].is_ended or turns[-1].message != len(request.messages) - 1:
        return ""
    ends = markers.call if "tool_calls" in request.messages[-1] else markers.reply
    return ends.last or ends.earlier


def _find_losses(skeleton: Skeleton, written: set[int], trained: frozenset[int]) -> list[str]:
    """What the template left out, given the numbers of the slots that it wrote. Some losses refuse the chat."""
    messages = skeleton.request.messages
    lost = [slot for number, slot in enumerate(skeleton.slots) if number not in written and slot.kind is not Kind.NAME]
    if not lost:
        return []
    kept = {skeleton.slots[number] for number in written}
    kept_kinds = {slot.kind for slot in kept}
    kept_messages = {slot.message for slot in kept if slot.kind is not Kind.NAME}
    last_reply = max((index for index, message in enumerate(messages) if message["role"] == "assistant"), default=0)

    losses = []
    for slot in lost:
        message = messages[slot.message]
        if slot.kind in (Kind.FUNCTION, Kind.ARGUMENT):
            if Kind.FUNCTION not in kept_kinds:
                raise Refusal(NO_CALLS)
            calls = "some of the parallel tool calls" if len(message["tool_calls"]) > 1 else "all or part of the call"
            raise Refusal(f"the chat template leaves out {calls} in message {slot.message + 1}. {REMEDY}")
        if message["role"] == "tool":
            raise Refusal(NO_RESULTS)
        if slot.message in trained and slot.message not in kept_messages and "tool_calls" not in message:
            raise _reply_is_lost(slot.message)
        if slot.kind is Kind.REASONING:
            losses.append(LOST_REASONING if slot.message == last_reply else LOST_EARLIER_REASONING)
        elif "tool_calls" in message:
            losses.append(LOST_BESIDE_CALL)
        elif slot.message in trained and slot not in kept:
            raise _reply_is_lost(slot.message)
        elif slot.message in trained:
            losses.append(LOST_PART_OF_REPLY)
        elif message["role"] in INSTRUCTING_ROLES:
            losses.append(LOST_SYSTEM)
        else:
            losses.append(f"have text with the role {message['role']!r}, which the chat template leaves out")
    return list(dict.fromkeys(losses))


def _reply_is_lost(index: int) -> Refusal:
    return Refusal(f"the chat template leaves out the reply in message {index + 1}. {REMEDY}")
