"""Chat templates: the text, the trained spans, and what is refused or left out.

The references are transformers' own rendering, and the real templates in the trl package with their `_training` twins.
"""

import json
import pickle
import random
import re
import runpy
from datetime import date
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from accel_trainer import UsageError
from accel_trainer.tasks.lm.chat import renderer
from accel_trainer.tasks.lm.chat.chat import Chat
from accel_trainer.tasks.lm.chat.jinja import JinjaTemplate
from accel_trainer.tasks.lm.chat.template import ChatTemplate, plain_template

SURVEY = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/lm_templates.py"))
CHATS, TOOLS, SPECIAL_TOKENS = SURVEY["CHATS"], SURVEY["TOOLS"], SURVEY["SPECIAL_TOKENS"]
says, calls, chat_of = SURVEY["says"], SURVEY["calls"], SURVEY["chat_of"]
SOURCES = SURVEY["trl_sources"]()
NAMES = [name for name in SOURCES if not name.endswith("_training")]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ASK, REPLY = says("user", "Q"), says("assistant", "A")

#: The only text that one of us trains on and the other does not. docs/chat-templates.md explains each.
KNOWN_DIFFERENCES = {
    "ours": re.compile(r"\n|</think>|(<think>\n)?THOUGHT_\d\n</think>\s*|<\|turn>model\n"),
    "twin": re.compile(r"<think>|<\|channel>thought\n"),
}


def template_of(source, day=None):
    return ChatTemplate(
        SOURCES.get(source, source) if isinstance(source, str) else source, SPECIAL_TOKENS, day or date.today()
    )


def trained(rendered):
    return [rendered.text[start:stop] for start, stop in rendered.spans]


def by_transformers(source, messages, **more):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **SPECIAL_TOKENS)
    tokenizer.chat_template = source
    return tokenizer.apply_chat_template(messages, tokenize=False, **more)


def shows(source, messages, *texts):
    """Whether transformers can be brought to write all the texts, with arguments in either form."""
    as_json = json.loads(json.dumps(messages))
    for message in as_json:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    for form in (messages, as_json):
        try:
            written = by_transformers(source, form, tools=TOOLS if "tool_calls" in str(form) else None)
        except Exception:
            continue
        if all(text in written for text in texts):
            return True
    return False


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    """The tests of one template run together, so that it is compiled once."""
    return request.param


def test_each_reply_and_call_is_trained_on_and_nothing_else_or_the_refusal_is_true(name):
    template = template_of(name)
    for kind, chat in CHATS.items():
        given = set(re.findall(r"[A-Z]+_\d", str(chat)))
        needed = {text for text in given if text.startswith(("REPLY", "CALL", "RESULT"))}
        try:
            rendered = template.render(chat, "here")
        except UsageError as error:
            assert chat.tools or kind == "system text"
            assert not shows(SOURCES[name], chat.messages, *needed)
            assert re.search(r"tool.call" if chat.tools else "without the system text", str(error))
            assert "--data.chat-template" in str(error)
            continue
        written = {text for text in given if text in rendered.text}
        learnt = set(re.findall(r"[A-Z]+_\d", " ".join(trained(rendered))))
        assert needed <= written, kind
        assert learnt == {text for text in written if text.startswith(("REPLY", "CALL", "THOUGHT", "BESIDE"))}, kind
        assert bool(rendered.losses) == (written != given), kind
        assert trained(rendered)[-1].removesuffix("</s>").rstrip().endswith(tuple(template.turn_ends)) or (
            trained(rendered)[-1].endswith(template.turn_ends[0])
        ), kind
        assert '\\"days' not in rendered.text and "'days'" not in rendered.text and '"3"' not in rendered.text, kind


def test_the_spans_are_those_that_the_training_twin_marks(name):
    template = template_of(name)
    for kind in CHATS if f"{name}_training" in SOURCES else []:
        try:
            rendered = template.render(CHATS[kind], "here")
        except UsageError:
            continue
        marked = SURVEY["twin_spans"](SOURCES[name], SOURCES[f"{name}_training"], CHATS[kind], rendered.text)
        for side, text in SURVEY["differences"](rendered, marked) if marked else []:
            assert KNOWN_DIFFERENCES[side].fullmatch(text), (kind, side, text)


def test_the_comparison_with_a_twin_notices_a_wrong_span():
    chat = CHATS["several turns"]
    rendered = template_of("qwen2_5").render(chat, "here")
    marked = SURVEY["twin_spans"](SOURCES["qwen2_5"], SOURCES["qwen2_5_training"], chat, rendered.text)
    without_the_first = rendered._replace(spans=rendered.spans[1:])
    assert any("REPLY_1" in text for _, text in SURVEY["differences"](without_the_first, marked))


def test_the_text_is_what_transformers_writes(name):
    chat = CHATS["several turns"]
    template = template_of(name)
    messages = chat.messages
    if not shows(SOURCES[name], messages, "REPLY_1"):
        messages = [says(each["role"], [{"type": "text", "text": each["content"]}]) for each in messages]
    expected = by_transformers(SOURCES[name], messages)
    is_left_open = expected.endswith("REPLY_2")
    assert template.render(chat, "here").text == expected + (template.turn_ends[0] if is_left_open else "")
    expected_prompt = by_transformers(SOURCES[name], messages[:-1], add_generation_prompt=True)
    assert template.prompt(Chat(chat.messages[:-1]), "here") == expected_prompt


def test_texts_that_repeat_or_quote_the_template_move_no_span(name):
    """A chat is trained on as the same chat with harmless words is."""
    template = template_of(name)
    generator = random.Random(name)
    harmless = template.render(CHATS["several turns"], "here").text
    # A template acts on the tags that it looks for, and gpt-oss refuses its own.
    sought = {"think>", "<|channel|>", *JinjaTemplate(SOURCES[name], {}, date.today()).sought_tags()}
    quotable = re.sub("|".join(map(re.escape, sought)) + r'|[A-Z]+_\d|["\\\']', "", harmless[-400:])
    pieces = [*template.turn_ends, "assistant", "user", "ok", "ok", "@~1~@", quotable.replace("\n", " "), quotable]
    if "<|" in sought:  # It escapes every marker.
        pieces = [piece.replace("<|", "") for piece in pieces]
    for kind in ("several turns", "call and result", "text beside a call"):
        try:
            expected = trained(template.render(CHATS[kind], "here"))
        except UsageError:
            continue
        for _ in range(4):
            words = {word: generator.choice(pieces).strip() for word in re.findall(r"[A-Z]+_\d", str(CHATS[kind]))}
            words["CALL_1"] = words.get("CALL_1", "").replace("\n", " ")  # Templates differ in how they escape it.

            def put_in(text, words=words, spell=str):
                return re.sub(r"[A-Z]+_\d", lambda found: spell(words[found[0]]), text)

            messages = json.loads(put_in(json.dumps(CHATS[kind].messages), spell=lambda text: json.dumps(text)[1:-1]))
            rendered = template.render(chat_of(*messages, tools=CHATS[kind].tools), "here")
            assert trained(rendered) == [put_in(span) for span in expected], (kind, words)


def test_where_a_template_appends_a_span_is_what_the_turn_adds_to_its_prompt(name):
    """That is how the release found turns. The texts are blank, or have whitespace or tags at their ends."""
    template = template_of(name)
    generator = random.Random(name)
    texts = [
        "",
        " ",
        "\n",
        "ok",
        " ok ",
        "\n\nok\n",
        "ok\n\nok",
        "<think>",
        "<think>\nhm\n</think>\n\nok",
        "ok </think>",
    ]
    for _ in range(12):
        roles = ["user", "assistant"] * 2 if generator.random() < 0.7 else ["user", "assistant", "assistant", "user"]
        chat = chat_of(*(says(role, generator.choice(texts)) for role in roles))
        try:
            rendered = template.render(chat, "here")
        except UsageError as error:
            assert re.search("refuses these messages|leaves out the reply", str(error))
            continue
        assert len(rendered.spans) == len(chat.trained)
        if roles[2] == "assistant" and not all(reply["content"].strip() for reply in chat.messages[1:3]):
            continue  # Where a template joins a reply to a blank one, the two have one marker between them.
        for index, span in zip(sorted(chat.trained), rendered.spans, strict=True):
            before = template.prompt(Chat(chat.messages[:index]), "here")
            through = template.render(Chat(chat.messages[: index + 1]), "here").text.rstrip()
            is_ended = through.endswith(template.turn_ends[0])
            if is_ended and through.startswith(before) and rendered.text.startswith(through):
                assert span == (len(before), len(through)), chat.messages


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("smollm2", ["<|im_end|>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),  # <|end|> also closes the reasoning.
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("gemma4", ["<turn|>", "<|tool_response>"]),
        ("olmo3_instruct", ["</s>", "<|im_end|>"]),
        ("phi3", ["<|end|>"]),
        ("cohere2", ["<|END_OF_TURN_TOKEN|>"]),
        ("llama3_1_v2", ["<|eot_id|>"]),  # It always writes the generation prompt.
        ("lfm2_2_5_vl_v2", ["<|im_end|>"]),
        (plain_template(True), ["</s>"]),
    ],
    ids=lambda value: str(value)[:16],
)
def test_turn_ends_are_the_markers_at_which_generating_stops(source, expected):
    assert template_of(source).turn_ends == expected


def test_a_template_without_an_end_marker_is_trained_to_write_the_next_roles():
    rendered = template_of("glm4moe").render(CHATS["call and result"], "here")
    assert [re.findall(r"<\|\w+\|>", span) for span in trained(rendered)] == [
        ["<|observation|>"],
        ["<|user|>"],
        ["<|user|>"],
    ]
    assert trained(template_of("glm4moe").render(CHATS["ends in a call"], "here"))[0].endswith("<|observation|>")


def test_a_template_that_cannot_teach_stopping_is_warned_of():
    source = "{% for m in messages %}## {{ m.role }}: {{ m.content }}\n{% endfor %}"
    source += "{{ '## assistant:' * add_generation_prompt }}"
    rendered = template_of(source).render(chat_of(ASK, says("assistant", 'say "hi"'), ASK, REPLY), "here")
    assert trained(rendered) == [' say "hi"', " A"]
    assert rendered.losses == [renderer.NO_END]


def test_a_plain_header_is_not_taken_for_an_end_marker():
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template = template_of(source + "{{ 'assistant:' if add_generation_prompt else eos_token }}")
    assert trained(template.render(chat_of(ASK, REPLY, ASK, REPLY), "here")) == [" A", " A\n</s>"]
    assert template.turn_ends == ["</s>"]


def test_only_the_chosen_replies_are_trained_on():
    replies = [says("assistant", f"A{number}") for number in range(3)]
    chat = Chat([replies[0], ASK, replies[1], ASK, replies[2], ASK], frozenset({2}))
    assert trained(template_of(CHATML).render(chat, "here")) == ["A1<|im_end|>"]


def test_a_result_written_inside_the_turn_is_not_trained_on():
    assert trained(template_of("gemma4").render(CHATS["text beside a call"], "here")) == [
        '<|tool_call>call:forecast{city:<|"|>CALL_1<|"|>,days:3}<tool_call|><|tool_response>',
        "BESIDE_1<turn|>",
        "REPLY_1<turn|>",
    ]


@pytest.mark.parametrize(
    ("source", "reply", "expected"),
    [
        ("muse_spark", "a <|eot|> b", " to=user<|message|>a < |eot|> b<|eot|>"),  # It escapes markers.
        ("laguna", "a </assistant>", "\na </assistant>\n</assistant>"),  # It looks for its marker in a reply.
    ],
)
def test_a_marker_that_the_template_acts_on_does_not_end_the_reply(source, reply, expected):
    rendered = template_of(source).render(chat_of(says("user", reply), says("assistant", reply)), "here")
    assert trained(rendered) == [expected]


def test_a_marker_in_the_name_of_an_argument_does_not_end_the_call():
    call = calls("Oslo")
    call["tool_calls"][0]["function"]["arguments"] = {"<|im_end|>": 1}
    (span,) = trained(template_of("qwen2_5").render(chat_of(ASK, call), "here"))
    assert span.endswith('{"<|im_end|>": 1}}\n</tool_call><|im_end|>')


@pytest.mark.parametrize(
    ("source", "kind", "loss"),
    [
        ("deepseek_r1_distill", "inline reasoning", renderer.LOST_REASONING),
        ("qwen3", "reasoning in two turns", renderer.LOST_EARLIER_REASONING),
        ("llama3_1", "text beside a call", renderer.LOST_BESIDE_CALL),
        ("deepseekv3", "call and result", renderer.LOST_TOOLS),
        (CHATML.replace("in messages", "in messages if m.role != 'system'"), "system text", renderer.LOST_SYSTEM),
        (CHATML.replace("m.content", "m.content | lower"), "several turns", renderer.REWRITTEN),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_left_out_is_named(source, kind, loss):
    assert template_of(source).render(CHATS[kind], "here").losses == [loss]


def test_a_message_with_an_unknown_role_is_named():
    rendered = template_of("qwen3").render(chat_of(ASK, says("critic", "Q"), REPLY), "here")
    assert rendered.losses == ["have text with the role 'critic', which the chat template leaves out"]


@pytest.mark.parametrize(
    ("source", "chat", "cause"),
    [
        ("smollm2", CHATS["call and result"], "cannot write tool calls"),
        ("gemma3", CHATS["call and result"], "cannot write tool calls"),  # It says that roles must alternate.
        ("phi3", chat_of(ASK, says("tool", "7"), REPLY), "cannot write the results"),
        ("gptoss", CHATS["parallel calls"], "leaves out some of the parallel tool calls in message 2"),
        ("gemma", CHATS["system text"], "System role not supported.*into a user's message"),
        ("deepseek_r1_distill", chat_of(ASK, says("assistant", "<think>hm</think>")), "leaves out the reply"),
        (CHATML.replace("in messages", "in messages[:3]"), CHATS["several turns"], "leaves out the reply in message 4"),
        ("{% for m in messages %}", CHATS["one turn"], "not valid Jinja"),
        ("{{ messages.__class__.__mro__ }}", CHATS["one turn"], "unsafe"),
        ({"rag": CHATML}, CHATS["one turn"], r"\(rag\) is the default"),
    ],
    ids=range(10),
)
def test_a_refusal_names_the_row_the_cause_and_the_remedy(source, chat, cause):
    with pytest.raises(UsageError, match=f"^data.jsonl, line 3: .*{cause}.*--data.chat-template"):
        template_of(source).render(chat, "data.jsonl, line 3")


@pytest.mark.parametrize("kind", ["reasoning field", "inline reasoning"])
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>THOUGHT_1<|end|><|start|>assistant<|channel|>final<|message|>REPLY_1",
        ),
        ("qwen3", "<think>\nTHOUGHT_1\n</think>\n\nREPLY_1"),
        ("smollm2", "<think>\nTHOUGHT_1\n</think>\n\nREPLY_1"),
        ("mistral_large_4", "[THINK]THOUGHT_1[/THINK]REPLY_1"),
        (CHATML.replace("{{ m.content }}", "{{ m.inner_thoughts }}|{{ m.content }}"), "THOUGHT_1|REPLY_1"),
    ],
    ids=range(5),
)
def test_reasoning_is_put_where_the_template_reads_it(source, expected, kind):
    assert expected in trained(template_of(source).render(CHATS[kind], "here"))[0]


CALLS_WITH_IDS = (
    "{% for m in messages %}[{{ m.role | upper }}]{{ m.content }}{% for call in m.tool_calls %}"
    "{{ raise_exception('Ids have 9 characters') if call.id | length != 9 else '' }}"
    "{{ call.id }}:{{ call.function.name }}{{ call.function.arguments }}{% endfor %}"
    "{{ ' from ' + m.name + ' ' + m.tool_call_id if m.role == 'tool' else '' }}</s>{% endfor %}"
    "{{ '[ASSISTANT]' * add_generation_prompt }}"
)


def test_ids_names_and_arguments_take_the_form_that_the_template_wants():
    call = calls("Köln", "Oslo")
    call["tool_calls"][0]["id"], call["tool_calls"][1]["id"] = "call_first_of_two", "b"
    results = [says("tool", "cold", tool_call_id="b"), says("tool", "warm")]
    chat = chat_of(ASK, call, *results, REPLY)
    before = repr(chat)
    rendered = template_of(CALLS_WITH_IDS).render(chat, "here")
    assert trained(rendered) == [
        'call00001:forecast{"city": "Köln", "days": 3}call00002:forecast{"city": "Oslo", "days": 3}</s>',
        "A</s>",
    ]
    assert "cold from forecast call00002</s>[TOOL]warm from forecast call00001</s>" in rendered.text
    assert repr(chat) == before


def test_a_developer_is_the_system_unless_the_template_knows_that_role():
    chat = chat_of(says("developer", "D"), ASK, REPLY)
    assert template_of(CHATML).render(chat, "here").text.startswith("<|im_start|>system\nD")
    knowing = CHATML + "{% if messages[0].role == 'developer' %}{% endif %}"
    assert template_of(knowing).render(chat, "here").text.startswith("<|im_start|>developer\nD")


def test_a_chat_with_tools_takes_the_template_named_for_them():
    sources = {"default": SOURCES["smollm2"], "tool_use": SOURCES["qwen2_5"]}
    for kind in ("one turn", "call and result"):
        chat = CHATS[kind]
        expected = by_transformers(sources, chat.messages, tools=chat.tools or None)
        assert template_of(sources).render(chat, "here").text == expected


def test_options_are_variables_of_the_template():
    template = template_of("qwen3")
    assert trained(template.render(chat_of(ASK, REPLY), "here")) == ["<think>\n\n</think>\n\nA<|im_end|>"]
    without_thinking = chat_of(ASK, REPLY, options={"enable_thinking": False})
    assert trained(template.render(without_thinking, "here")) == ["A<|im_end|>"]


@pytest.mark.parametrize("option", ["messages", "tools", "eos_token", "add_generation_prompt", "strftime_now"])
def test_options_may_not_override_what_we_give(option):
    with pytest.raises(UsageError, match=f"here: .*may not set '{option}'"):
        template_of(CHATML).render(chat_of(ASK, REPLY, options={option: "x"}), "here")


@pytest.mark.parametrize(("source", "written"), [("llama3_2", "03 Feb 2001"), ("gptoss", "2001-02-03")])
def test_the_date_is_the_given_day_in_another_process_too(source, written):
    template = template_of(source, date(2001, 2, 3))
    assert written in template.render(CHATS["one turn"], "here").text
    assert written in pickle.loads(pickle.dumps(template)).prompt(Chat([ASK]), "here")
    assert template.uses_date and not template_of(CHATML).uses_date


def test_the_plain_template_writes_ordinary_chats_as_the_release_did():
    chat = chat_of(says("system", "S"), ASK, REPLY)
    assert template_of(plain_template(False)).render(chat, "here").text == "system:\nS\nuser:\nQ\nassistant:\nA</s>\n"
    assert template_of(plain_template(True)).prompt(Chat([ASK]), "here") == "<s>user:\nQ\nassistant:\n"


@pytest.mark.parametrize("kind", CHATS)
def test_the_plain_template_leaves_out_nothing(kind):
    chat = CHATS[kind]
    rendered = template_of(plain_template(True)).render(chat, "here")
    assert rendered.text == by_transformers(plain_template(True), chat.messages, tools=chat.tools or None)
    assert all(word in rendered.text for word in re.findall(r"[A-Z]+_\d", str(chat)))
    assert rendered.losses == []
    assert [span.endswith("</s>") for span in trained(rendered)] == [True] * len(chat.trained)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (CHATML.replace("m.content", "m.content | replace('\\n\\n', '\\n')"), "a\nlong reply<|im_end|>"),
        (CHATML.replace("{{ m.role }}", "{{ m.role }}{{ '!' * (m.content == 'Q') }}"), "a\n\nlong reply<|im_end|>"),
        (
            "{% for m in messages %}{{ m.content }}{{ '</s>' if m.role == 'assistant' else ' ' }}{% endfor %}",
            "a\n\nlong reply</s>",
        ),
    ],
    ids=["changes the text", "depends on the words", "has no headers"],
)
def test_unusual_templates_are_followed(source, expected):
    reply = says("assistant", "a\n\nlong reply")
    rendered = template_of(source).render(chat_of(ASK, reply, ASK, reply), "here")
    assert trained(rendered) == [expected, expected]
    assert rendered.losses == []


@pytest.mark.parametrize("source", ["qwen3", "gptoss", "llama3_1"])
def test_a_chat_takes_two_renders_at_most_and_one_if_its_shape_is_known(source, monkeypatch):
    template = template_of(source)
    template.render(CHATS["call and result"], "here")
    renders = []
    write = JinjaTemplate.write
    monkeypatch.setattr(JinjaTemplate, "write", lambda *arguments: renders.append(1) or write(*arguments))
    for word, expected in [("first", 2), ("second", 1)]:
        renders.clear()
        turn = [says("user", word), calls(word), says("tool", f'"{word}"'), says("assistant", word)]
        assert len(template.render(chat_of(*turn * 50, tools=TOOLS), "here").spans) == 100
        assert len(renders) == expected


def test_the_cache_of_shapes_is_bounded(monkeypatch):
    monkeypatch.setattr(renderer, "CACHED_CHARACTERS", 2000)
    subject = renderer.Renderer(JinjaTemplate(CHATML, SPECIAL_TOKENS, date.today()))
    for width in range(200):
        assert trained(subject.render(chat_of(says("user", "Q" + " " * width), REPLY))) == ["A<|im_end|>"]
    assert 0 < len(subject._layouts) < 20
