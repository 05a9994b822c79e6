"""Fine-tuning data as people have it: what is trained on, what is named, and what is refused."""

import csv
import json
from datetime import date
from pathlib import Path

import pytest
import tiny_models
import tokenizers
import transformers
from harness import cli, real_data
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tiny_models import write_rows

from accel_trainer import UsageError, parse
from accel_trainer.tasks.lm.chat.chat import Chat
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.task import LanguageModelTask

END = "<|endoftext|>"
TOOLS_TEMPLATE = (
    "{% if tools %}<tools>{{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ '<' + m.role + '>\\n' }}"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}[{{ call.function.name }} {{ call.function.arguments | tojson }}]{% endfor %}"
    "{{ eos_token + '\\n' }}{% endfor %}{{ '<assistant>\\n' if add_generation_prompt }}"
)


def task(flags):
    return LanguageModelTask(parse(LanguageModelConfig, f"--data.val-fraction 0 {flags}".split()))


def seen(rows, flags="", template=TOOLS_TEMPLATE, path="a.jsonl"):
    """What `inspect --json` would print."""
    if rows is not None:
        write_rows(path, rows)
    if template != "stored":
        tiny_models.tokenizer(template).inner.save_pretrained("words")
    return task(f"--data.path {path} --data.tokenizer words {flags}").inspect_data(100).facts


def trained(facts):
    return [[span.removesuffix(END) for span in example["trained"]] for example in facts["examples"]]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*texts):
    return [said("assistant" if index % 2 else "user", text) for index, text in enumerate(texts)]


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


PARTS = [{"type": "text", "text": "Name "}, {"type": "text", "value": "it.\n\nA cat"}]
ONE_EXCHANGE = {
    "openai": {"messages": [said("system", "Be brief."), *chat("Name it.\n\nA cat", "Tom")]},
    "parts": {"system": "Be brief.", "messages": [said("user", PARTS), said("assistant", [{"text": "Tom"}])]},
    "sharegpt": {"conversations": shared(("system", "Be brief."), ("human", "Name it.\n\nA cat"), ("gpt", "Tom"))},
    "in_a_cell": {"System": "Be brief.", "Messages": json.dumps(chat("Name it.\n\nA cat", "Tom"))},
    "alpaca": {"system": "Be brief.", "instruction": "Name it.", "input": "A cat", "output": "Tom"},
    "dolly": {"system_prompt": "Be brief.", "instruction": "Name it.", "context": "A cat", "response": "Tom"},
    "trl": {"system": "Be brief.", "prompt": "Name it.\n\nA cat", "completion": "Tom"},
    "trl_chat": {
        "prompt": [said("system", "Be brief."), said("user", "Name it.\n\nA cat")],
        "completion": [said("assistant", "Tom")],
    },
}
WRITTEN = f"<system>\nBe brief.{END}\n<user>\nName it.\n\nA cat{END}\n<assistant>\nTom{END}\n"


def assert_all_are_the_one_exchange(facts, count):
    assert [(each["text"], each["trained"]) for each in facts["examples"]] == [(WRITTEN, [f"Tom{END}"])] * count
    assert facts["warnings"] == []


def test_every_layout_gives_the_same_example_in_one_file_or_in_many():
    assert_all_are_the_one_exchange(seen(list(ONE_EXCHANGE.values())), len(ONE_EXCHANGE))
    Path("set").mkdir()
    for name, row in ONE_EXCHANGE.items():
        write_rows(f"set/{name}.jsonl", [row])
    assert_all_are_the_one_exchange(seen(None, path="set"), len(ONE_EXCHANGE))


def test_named_fields_still_bring_alpacas_input_and_the_system_text():
    flags = "--data.prompt-field instruction --data.response-field output"
    assert_all_are_the_one_exchange(seen([ONE_EXCHANGE["alpaca"]], flags), 1)


def test_a_table_with_titles_above_its_header_is_read():
    with Path("a.csv").open("w", newline="") as file:
        rows = [["Export of May"], [], ["Made by", "a tool"], ONE_EXCHANGE["alpaca"], ONE_EXCHANGE["alpaca"].values()]
        csv.writer(file).writerows(rows)
    assert_all_are_the_one_exchange(seen(None, path="a.csv"), 1)
    assert "3 line(s) above the header" in cli("inspect lm --data.path a.csv").stdout


def test_a_first_row_with_a_list_of_its_own_is_a_row():
    rows = [{"prompt": f"Q{n}", "response": f"A{n}", "items": [{"prompt": "no", "response": "no"}]} for n in range(2)]
    facts = seen(rows)
    assert trained(facts) == [["A0"], ["A1"]] and "not used: items" in facts["warnings"][0]


def test_only_the_completion_of_a_conversational_prompt_is_trained_on_and_all_of_a_history():
    rows = [
        {"prompt": chat("a", "b", "c"), "completion": [said("assistant", "d")]},
        {"history": [["a", "b"]], "instruction": "c", "output": "d"},
    ]
    facts = seen(rows)
    assert trained(facts) == [["d"], ["b", "d"]]
    assert facts["examples"][0]["text"] == facts["examples"][1]["text"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(st.lists(st.tuples(st.text("ab 猫\n", min_size=1).map(lambda text: f"x{text}x"), st.booleans()), min_size=1))
def test_exactly_the_replies_with_weight_are_trained_on(replies):
    messages = chat("first", "reply")
    for text, weighted in replies:
        messages += [said("user", text), said("assistant", text, weight=int(weighted))]
    facts = seen([{"messages": messages}], "--data.context 4096")
    assert trained(facts) == [["reply", *(text for text, weighted in replies if weighted)]]


FUNCTION = {"name": "brew", "parameters": {"type": "object", "properties": {"cups": {"type": "integer", "max": 9}}}}
ARGUMENTS = {"cups": 3, "strength": 1.5, "milk": False, "code": "007"}
CALL = {"name": "brew", "arguments": ARGUMENTS}


def with_call(call, result=None, **fields):
    turns = [said("user", "Tea"), call, result or said("tool", "ready"), said("assistant", "Here.")]
    return {"tools": [{"type": "function", "function": FUNCTION}], "messages": turns} | fields


TOOL_CHATS = [
    with_call(said("assistant", None, tool_calls=[{"type": "function", "function": CALL}])),
    with_call(said("assistant", "", tool_calls=[{"function": CALL | {"arguments": json.dumps(ARGUMENTS)}}])),
    with_call({"role": "assistant", "tool_calls": [CALL]}, tools=[FUNCTION]),
    with_call(said("assistant", None, function_call=CALL), said("function", "ready"), tools=None, functions=[FUNCTION]),
    with_call(*shared(("function_call", json.dumps(CALL)), ("observation", "ready")), tools=json.dumps([FUNCTION])),
]


def test_calls_results_and_tools_reach_the_template_with_their_numbers():
    facts = seen(TOOL_CHATS)
    assert trained(facts) == [[f"[brew {json.dumps(ARGUMENTS)}]", "Here."]] * len(TOOL_CHATS)
    (text,) = {example["text"] for example in facts["examples"]}
    assert json.dumps(FUNCTION) in text and "<tool>\nready" in text and facts["warnings"] == []


def test_parquets_nulls_for_other_rows_keys_are_not_trained_on():
    import datasets

    def row(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        tool = {"name": "f", "parameters": {"properties": {key: {"type": "string"} for key in arguments}}}
        return {"tools": [tool], "messages": [said("user", "Go"), said("assistant", "", tool_calls=[call])]}

    rows = [row({"cups": 3}), row({"city": "Oslo"})]
    datasets.Dataset.from_list(rows).to_parquet("a.parquet")
    assert seen(None, path="a.parquet") == seen(rows)
    assert trained(seen([row({"cups": None})])) == [['[f {"cups": null}]']]


def test_reasoning_is_trained_on_in_each_of_its_forms():
    replies = [said("assistant", "4", **{name: "add"}) for name in ("reasoning_content", "reasoning", "thinking")]
    replies.append(said("assistant", [{"type": "thinking", "thinking": "add"}, {"type": "text", "text": "4"}]))
    assert trained(seen([{"messages": [said("user", "2+2"), reply]} for reply in replies])) == [["(add)4"]] * 4


def test_all_that_is_not_used_is_named_with_its_first_place():
    cutting = tiny_models.CHATML.replace("m.content", "m.content.rpartition('</think>')[2]")
    rows = [
        {"messages": chat("a", "b")},
        {"id": 7, "messages": [said("user", "a", mood="calm"), said("critic", "so-so"), said("assistant", "b")]},
        {"messages": chat("a", "<think>hm</think>b")},
        {"messages": chat("a", "", "c", "d")},
        {"messages": [said("user", "a"), said("assistant", "b", weight=0)]},
    ]
    warnings = seen(rows, template=cutting)["warnings"]
    for words, line in (
        ("mood (of a message), id", 2),
        ("'critic'", 2),
        ("reasoning", 3),
        ("empty", 4),
        ("dropped", 5),
    ):
        assert sum(words in warning and warning.endswith(f"a.jsonl, line {line}") for warning in warnings) == 1, words


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "a", "completion": "b", "label": False}, ["label", "KTO"]),
        ({"messages": chat("a", "b"), "kto_tag": True}, ["kto_tag", "KTO"]),
        ({"messages": chat("a", "b"), "images": ["a.png"]}, ["images"]),
        ({"messages": chat([{"type": "image_url", "image_url": {"url": "a"}}], "b")}, ["image_url", "message 1"]),
        ({"messages": [said("user", "a"), said("assistant", "b", weight=0.5)]}, ["weight 0.5"]),
        ({"messages": chat("a", None)}, ["message 2", "null"]),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, ["--objective sft"]),
        ({"text": "a"}, ["--data.mix"]),
        (with_call(said("assistant", "", tool_calls=[{"name": "f", "arguments": "{oops"}])), ["not a JSON object"]),
        (with_call(said("assistant", "", tool_calls=[CALL]), tools="none"), ["tools"]),
        (
            with_call(said("assistant", "", tool_calls=[CALL]), tools=json.loads('[{"a":' * 40 + "1" + "}]" * 40)),
            ["nested"],
        ),
    ],
)
def test_what_is_not_trained_on_is_refused_by_name(row, words):
    with pytest.raises(UsageError) as caught:
        seen([{"messages": chat("a", "b")}, row])
    assert all(word in str(caught.value) for word in ["a.jsonl, line 2", *words]), caught.value


def test_calls_that_the_template_cannot_write_are_refused_and_the_flag_gives_another():
    with pytest.raises(UsageError, match=r"tool calls.*--data\.chat-template"):
        seen(TOOL_CHATS, template=tiny_models.CHATML)
    Path("mine.jinja").write_text(TOOLS_TEMPLATE)
    tiny_models.tokenizer(TOOLS_TEMPLATE).inner.save_pretrained("other")
    expected = seen(TOOL_CHATS)
    for name in ("mine.jinja", "other", "other/chat_template.jinja"):
        assert seen(TOOL_CHATS, f"--data.chat-template {name}", tiny_models.CHATML) == expected
    assert "brew" in trained(seen(TOOL_CHATS, "--data.chat-template plain"))[0][0]


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("", f"<user>\nQ{END}\n<assistant>\nA{END}\n"),
        ("--data.chat-template none", f"Q\nA{END}"),
        ("--data.separator =>", f"Q=>A{END}"),
    ],
)
def test_pairs_go_through_the_template_unless_told_otherwise(flags, text):
    assert seen([{"prompt": "Q", "response": "A"}], flags)["examples"][0]["text"] == text


def test_a_prompt_that_is_already_rendered_is_not_rendered_again():
    facts = seen([{"prompt": f"<user>\nQ{END}\n<assistant>\n", "completion": f"A{END}\n"}])
    assert facts["examples"][0]["text"] == f"<user>\nQ{END}\n<assistant>\nA{END}" and trained(facts) == [["A"]]


def sentencepiece_like(folder="words"):
    """It puts a start token and a space before each text, and has no template."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=list("\n:"))
    backend.train_from_iterator(["what is it red plum user assistant"], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    words.save_pretrained(folder)
    return words


@pytest.mark.parametrize("separator", ["\n", " ", ""])
def test_a_pair_has_the_tokens_of_its_whole_text_and_a_prompt_begins_as_they_do(separator):
    words = sentencepiece_like()
    write_rows("a.jsonl", [{"prompt": "what is it:", "response": "red plum"}])
    flags = ["--data.path", "a.jsonl", "--data.tokenizer", "words", "--data.separator", separator]
    lm = LanguageModelTask(parse(LanguageModelConfig, flags))
    tokens, is_trained = lm.dataset("train").examples(0)[0]
    assert tokens.tolist() == words(f"what is it:{separator}red plum</s>").input_ids
    prompt = lm.inputs.form.prompt_tokens(Chat([said("user", "what is it:")]))
    assert prompt == tokens[~is_trained].tolist()
    exported = lm.inputs.exported_tokenizer()
    assert exported.apply_chat_template(chat("what is it:"), add_generation_prompt=True).input_ids == prompt
    assert exported.apply_chat_template(chat("what is it:", "red plum")).input_ids == tokens.tolist()


@pytest.mark.parametrize(
    "make_row",
    [
        lambda start, end: {"text": f"{start}red plum{end}"},
        lambda start, end: {"prompt": f"{start}what is it", "response": f"red plum{end}"},
        lambda start, end: {"messages": chat(f"{start}what is it", f"red plum{end}")},
    ],
    ids=["document", "pair", "chat"],
)
def test_there_is_one_start_and_one_end_marker_in_every_form(make_row):
    sentencepiece_like()
    found = [seen([make_row(*markers)] * 9, "--data.context 32", "stored") for markers in [("", ""), ("<s>", "</s>\n")]]
    clean, marked = (facts["examples"][0]["text"] for facts in found)
    for text in (clean, marked):
        assert text.startswith("<s>") and "<s><s>" not in text and "</s></s>" not in text
    assert clean.replace("<s> ", "<s>") == marked.replace("<s> ", "<s>")
    assert "not doubled" in found[1]["warnings"][0]


PREFERENCES = [
    {"prompt": "Q", "chosen": "yes", "rejected": "no"},
    {"question": "Q", "chosen": "yes", "rejected": "no"},
    {"prompt": chat("Q"), "chosen": [said("assistant", "yes")], "rejected": [said("assistant", "no")]},
    {"chosen": chat("Q", "yes"), "rejected": chat("Q", "no")},
    {"prompt": "Q", "chosen": chat("Q", "yes"), "rejected": chat("Q", "no"), "messages": chat("Q", "yes")},
    {
        "conversations": shared(("human", "Q")),
        "chosen": shared(("gpt", "yes"))[0],
        "rejected": shared(("gpt", "no"))[0],
    },
]


def test_preferences_in_each_layout_compare_the_answers_alone():
    texts = [f"<user>\nQ{END}\n<assistant>\n{answer}{END}\n" for answer in ("yes", "no")]
    examples = seen(PREFERENCES)["examples"]
    assert [example["text"] for example in examples] == texts * len(PREFERENCES)
    assert [example["trained"] for example in examples] == [[f"yes{END}\n"], [f"no{END}\n"]] * len(PREFERENCES)
    assert trained(seen(PREFERENCES, "--objective sft")) == [["yes"]] * len(PREFERENCES)
    assert trained(seen([{"chosen": "H: Q\nA: yes", "rejected": "H: Q\nA: yet"}])) == [[" yes"], [" yet"]]
    with pytest.raises(UsageError, match="DPO needs chosen and rejected"):
        seen([ONE_EXCHANGE["trl"]], "--objective dpo")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(st.lists(st.integers(0, 7), min_size=1, max_size=30), st.sampled_from(["", "--objective sft"]))
def test_a_split_keeps_a_prompt_on_one_side(prompts, objective):
    write_rows("a.jsonl", [{"prompt": str(p), "chosen": f"y{n}", "rejected": "no"} for n, p in enumerate(prompts)])
    lm = task(f"--data.path a.jsonl --data.tokenizer byte --data.val-fraction 0.3 {objective}")
    splits = [lm.inputs.splits.in_order.get(split, []) for split in ("train", "val")]
    train, val = ([split.examples(index)[0].tokens[0] for index in range(len(split))] for split in splits)
    assert not set(train) & set(val) and len(train) + len(val) == len(prompts)
    assert train and bool(val) == (len(set(prompts)) > 1)


def test_the_default_context_suits_the_longest_example_and_a_short_one_says_what_would_fit():
    write_rows("a.jsonl", [{"prompt": "Q", "response": "x" * size} for size in (10, 20, 1100)])
    facts = task("--data.path a.jsonl --data.tokenizer byte").inspect_data(0).facts
    assert (facts["context"], facts["warnings"], facts["lengths"]["train"][50]) == (1280, [], 23)
    warnings = task("--data.path a.jsonl --data.tokenizer byte --data.context 64").inspect_data(0).facts["warnings"]
    assert "1102 would fit" in warnings[-1]
    assert not task("--data.path a.jsonl --data.tokenizer byte --data.context 1102").inspect_data(0).facts["warnings"]


def test_the_date_and_named_templates_stay_with_the_run(run):
    dated = "{{ strftime_now('%d %b %Y') }}" + tiny_models.CHATML
    tiny_models.tokenizer({"default": dated, "rag": "R"}).inner.save_pretrained("words")
    write_rows("a.jsonl", [{"messages": chat(f"Q{n}", "A")} for n in range(9)])
    flags = "lm --data.path a.jsonl --data.tokenizer words --model.width 16 --duration 3 --sample.tokens 0 --out"
    cli(flags, run, before=stop_on_an_earlier_day)
    assert "Resuming" in cli(flags, run).stdout
    assert "02 Mar 2020" in (run / "example_with_trained_spans.txt").read_text()
    assert "<mark>⟦A&lt;|endoftext|&gt;⟧</mark>" in (run / "report.html").read_text()
    cli("export", run, "--to out")
    assert transformers.AutoTokenizer.from_pretrained("out", trust_remote_code=True).chat_template["rag"] == "R"


def stop_on_an_earlier_day():
    from harness import stop_soon

    from accel_trainer.tasks.lm import inputs

    class Earlier(date):
        @classmethod
        def today(cls):
            return date(2020, 3, 2)

    inputs.date = Earlier
    stop_soon()


def test_inspect_shows_the_spans_and_writes_no_run():
    write_rows("a.jsonl", [{"prompt": "Q\x1b[2J", "response": "A", "id": 1}] * 3)
    shown = cli("inspect lm --data.path a.jsonl --examples 1").stdout
    assert "Q\\x1b[2J\n⟦A\n⟧" in shown and "not used: id" in shown and "longest" in shown
    coloured = cli("inspect lm --data.path a.jsonl", env={"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": None}).stdout
    assert "\x1b[30;42mA" in coloured and "\x1b[2J" not in coloured
    last_line = cli("inspect lm --json --data.path a.jsonl --examples 3").stdout.splitlines()[-1]
    assert [example["trained"] for example in json.loads(last_line)["examples"]] == [["A\n"]] * 3
    assert sorted(path.name for path in Path().iterdir()) == [".cache", "a.jsonl"]


def test_real_tool_chats_train_on_every_call_and_on_no_result():
    path = real_data("text/glaive_tool_chats.json")
    tiny_models.tokenizer(TOOLS_TEMPLATE).inner.save_pretrained("words")
    facts = task(f"--data.path {path} --data.tokenizer words --data.context 99999").inspect_data(300).facts
    assert facts["warnings"] == []
    for row, spans in zip(json.loads(path.read_text()), trained(facts), strict=True):
        turns = [turn for turn in row["conversations"] if turn["from"] in ("gpt", "function_call")]
        for turn, span in zip(turns, spans, strict=True):
            call = json.loads(turn["value"]) if turn["from"] == "function_call" else None
            expected = (
                f"[{call['name']} {json.dumps(call['arguments'], ensure_ascii=False)}]" if call else turn["value"]
            )
            assert span == expected


def test_a_response_that_is_messages_written_as_json_is_text():
    for written in (json.dumps(chat("hi", "yo")), '{"from": "Ann", "value": 3}'):
        facts = seen([{"prompt": "Write JSON.", "response": written}])
        assert trained(facts) == [[written]] and "read as text" in facts["warnings"][0]
    both = [json.dumps(chat(greeting, "yo")) for greeting in ("hi", "ho")]
    facts = seen([{"prompt": "Write JSON.", "chosen": both[0], "rejected": both[1]}])
    assert [spans[0].partition(END)[0] for spans in trained(facts)] == both


def test_a_preferences_chat_may_end_with_its_chosen_answer_and_with_no_other():
    expected = seen([{"prompt": "2+2?", "chosen": "4", "rejected": "5"}])
    assert trained(expected) == [[f"4{END}\n"], [f"5{END}\n"]]
    assert seen([{"messages": chat("2+2?", "4"), "chosen": "4", "rejected": "5"}]) == expected
    with pytest.raises(UsageError, match="not the chosen one"):
        seen([{"messages": chat("2+2?", "3"), "chosen": "4", "rejected": "5"}])


@pytest.mark.parametrize("result", [["Rome", "Oslo"], [{"type": "hotel", "stars": 3}]])
def test_calls_and_results_lose_nothing_unnamed(result):
    call = {"name": "f", "input": {"city": "Rome"}, "server": "maps"}
    messages = [
        said("user", "Q"),
        said("assistant", None, tool_calls=[call]),
        said("tool", result),
        said("assistant", "A"),
    ]
    facts = seen([{"messages": messages}])
    assert trained(facts)[0][0] == '[f {"city": "Rome"}]' and json.dumps(result) in facts["examples"][0]["text"]
    assert "server (of a call)" in facts["warnings"][0]


def test_the_order_of_a_files_rows_does_not_decide_their_form():
    rows = [{"prompt": "a", "response": "b"}, {"messages": chat("c", "d")}]
    forwards, backwards = (seen(each, template=None)["examples"] for each in (rows, rows[::-1]))
    assert [example["text"] for example in forwards] == [example["text"] for example in backwards[::-1]]
    assert [example["text"] for example in forwards] == [f"user:\n{q}\nassistant:\n{a}{END}\n" for q, a in ("ab", "cd")]


def test_whole_texts_keep_one_question_on_one_side_however_their_answers_begin():
    def pair(question, start):
        return {side: f"Human: {question}\nAssistant: {start} {side}" for side in ("chosen", "rejected")}

    rows = [pair(question, f"I say {number}") for question in ("Why?", "How?") for number in range(5)]
    facts = seen(rows, "--data.val-fraction 0.1")
    splits = {(example["text"].split()[1], example["split"]) for example in facts["examples"]}
    assert splits == {("Why?", "train"), ("How?", "val")} and "without the template" in facts["warnings"][0]


def test_the_examples_that_are_answered_come_from_each_corpus_of_a_mix():
    for name in "ab":
        write_rows(f"{name}.jsonl", [{"prompt": f"{name}{n}", "response": "x"} for n in range(4)])
    mixed = task(
        "--data.mix a.jsonl=1 b.jsonl=9 --data.val-fraction 0.5 --data.tokenizer byte --data.split-by position"
    )
    first = [mixed.inputs.splits.val_examples[index] for index in range(3)]
    assert [mixed.tokenizer.decode(example.tokens.tolist()).split()[0] for example in first] == ["a2", "b2", "a3"]


def test_a_deciding_metric_that_will_not_exist_is_refused_before_training():
    with pytest.raises(UsageError, match="track-test"):
        task("--eval.metric exact_match --score.answers 2 --eval.track-test")
    with pytest.raises(UsageError, match=r"Add --eval\.metric choice_accuracy"):
        task("--score.choices questions.jsonl").extra_validation()
