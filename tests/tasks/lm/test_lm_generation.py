"""The engine against transformers' `generate`, its sampling against the probabilities, and the command."""

import json
import random
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import tiny_models
import torch
import transformers
from harness import cli, summary
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from accel_trainer import UsageError, load, parse
from accel_trainer.tasks.lm.config import DecoderConfig, LanguageModelConfig
from accel_trainer.tasks.lm.generation import engine as engines
from accel_trainer.tasks.lm.generation import sampling
from accel_trainer.tasks.lm.generation.decoding import PROMPT_SPREAD, DecoderDecoding, TransformersDecoding
from accel_trainer.tasks.lm.generation.engine import Engine, Prompt
from accel_trainer.tasks.lm.generation.sampling import Sampling, choose
from accel_trainer.tasks.lm.generation.shared_prompts import SharedPromptDecoding
from accel_trainer.tasks.lm.models.decoder import Decoder
from accel_trainer.tasks.lm.serving import generate as command
from accel_trainer.tasks.lm.task import LanguageModelTask

SHARING = ["llama", "gpt2", "qwen3", "mixtral", "phi", "granite"]
IN_STEP = ["mistral", "gemma2", "mamba", "bloom"]
WITHOUT_A_CACHE = """
import torch

class Sum(torch.nn.Module):
    def __init__(self, vocab_size, context):
        super().__init__()
        self.table = torch.nn.Embedding(vocab_size, vocab_size)

    def forward(self, input_ids, labels):
        logits = self.table(input_ids).cumsum(1)
        return {"logits": logits, "loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}
"""


def random_prompts(lengths, vocabulary=50):
    draw = random.Random(0)
    return [Prompt(draw.choices(range(1, vocabulary), k=length), number) for number, length in enumerate(lengths)]


def engine_for(flags, vocabulary=tiny_models.VOCABULARY):
    task = LanguageModelTask(parse(LanguageModelConfig, flags.split()))
    model = task.build_model().eval().requires_grad_(False)
    return model, partial(Engine, partial(task.adapter.decoding, model, 96), vocabulary)


def decoder_engine(context, stop=()):
    torch.manual_seed(0)
    model = Decoder(DecoderConfig(width=16), 50, context).eval().requires_grad_(False)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model, Engine(lambda length: DecoderDecoding(model, context), 50, stop)


def shapes_fed_to(model):
    fed = []
    model.register_forward_pre_hook(lambda module, inputs: fed.append(tuple(inputs[0].shape)))
    return fed


# The engine


@pytest.mark.parametrize("kind", [*SHARING, *IN_STEP])
def test_a_batch_gets_the_tokens_of_transformers_generate(kind):
    model, engine = engine_for(f"--model.name {tiny_models.save(kind)}")
    assert type(engine().decoding(60)) is (SharedPromptDecoding if kind in SHARING else TransformersDecoding)
    plain = transformers.AutoModelForCausalLM.from_pretrained(kind)
    prompts = random_prompts([9, 1, 20, 4, 9], tiny_models.VOCABULARY)

    def theirs(prompt, stop):
        tokens = plain.generate(torch.tensor([prompt.tokens]), max_new_tokens=40, do_sample=False, eos_token_id=stop)
        return tokens[0, len(prompt.tokens) :].tolist()

    stop = [theirs(prompts[0], [0])[5], prompts[2].tokens[12]]  # The second stands in a prompt, where it ends nothing.
    expected = [theirs(prompt, stop) for prompt in prompts]
    assert min(map(len, expected)) < max(map(len, expected)) == 40

    fed = shapes_fed_to(model)
    assert engine(stop).generate(prompts, Sampling(40, 0), samples=2) == [[reply, reply] for reply in expected]
    assert fed[:2] == [(1, 43) if kind in SHARING else (5, 1), (10, 1)]  # The prompts are read once.
    assert fed[-1][0] < 10 and {time for _, time in fed[1:]} == {1}  # Rows that have ended are dropped.


@pytest.mark.parametrize("kind", ["llama", "mamba", "decoder"])
def test_a_sample_depends_on_its_seed_and_numbers_and_not_on_its_batch(monkeypatch, kind):
    stop = range(5)
    if kind == "decoder":
        _, engine = decoder_engine(16, stop)  # Replies outgrow its context.
    else:
        engine = engine_for(f"--model.name {tiny_models.save(kind)}", 50)[1](stop)
    prompts = random_prompts([5, 16, 3, 40, 11, 17])
    asked = Sampling(20, temperature=3, seed=4)
    together = engine.generate(prompts, asked, samples=5)
    assert len({len(reply) for replies in together for reply in replies}) > 5
    assert [engine.generate([prompt], asked, samples=2)[0] for prompt in prompts] == [each[:2] for each in together]
    monkeypatch.setattr(engines, "MOST_SAMPLES", 3)
    monkeypatch.setattr(engines, "BATCH_TOKENS", 200)
    assert engine.generate(prompts[::-1], asked, samples=5) == together[::-1]
    assert engine.generate([prompts[0]._replace(number=9)], asked, samples=5) != together[:1]
    assert engine.generate(prompts[:1], Sampling(20, temperature=3, seed=5), samples=5) != together[:1]


def test_only_prompts_that_outgrow_a_sliding_window_go_in_step():
    model, engine = engine_for(f"--model.name {tiny_models.save('mistral', sliding_window=12)}")
    plain = transformers.AutoModelForCausalLM.from_pretrained("mistral")
    prompts = random_prompts([3, 30, 6, 7])
    expected = [plain.generate(torch.tensor([each.tokens]), max_new_tokens=6)[:, -6:].tolist() for each in prompts]
    fed = shapes_fed_to(model)
    assert engine().generate(prompts, Sampling(6, 0)) == expected
    assert fed[0] == (1, 9) and (2, 7) in fed


def test_a_batch_is_bounded_in_the_spread_of_its_prompts_and_in_its_cache(monkeypatch):
    model, engine = decoder_engine(128, stop=range(50))
    first_calls = shapes_fed_to(model)
    engine.generate(random_prompts([2, 2, 3 + PROMPT_SPREAD]), Sampling(1))
    monkeypatch.setattr(engines, "BATCH_TOKENS", 200)
    engine.generate(random_prompts([4, 4, 4]), Sampling(96))
    assert first_calls == [(2, 2), (1, 3 + PROMPT_SPREAD), (2, 4), (1, 4)]


def test_the_host_reads_the_device_once_a_token():
    reads = []

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__index__"):
                reads.append(function.__name__)
            return function(*args, **kwargs or {})

    engine = engine_for(f"--model.name {tiny_models.save('llama')}")[1]()
    with Reads():
        engine.generate(random_prompts([4, 5, 6]), Sampling(10, top_k=20), samples=2)
    assert reads == ["tolist"] * 10


def test_a_model_without_a_cache_is_given_its_whole_text():
    Path("summing.py").write_text(WITHOUT_A_CACHE)
    model, engine = engine_for("--model.name summing.py:Sum --data.tokenizer byte", 256)
    prompts = random_prompts([6, 2, 4], 256)
    expected = []
    for prompt in prompts:
        tokens = list(prompt.tokens)
        for _ in range(5):
            tokens.append(int(model.table.weight[tokens].sum(0).argmax()))
        expected.append([tokens[-5:]])
    assert engine().generate(prompts, Sampling(5, 0)) == expected


@given(st.lists(st.booleans(), min_size=1, max_size=12))
def test_filling_gaps_keeps_each_row_and_moves_only_the_last(stays):
    places = [place for place, does in enumerate(stays) if does]
    filled = engines._with_gaps_filled(places)
    assert sorted(filled) == places and all(old == new or old >= len(places) for new, old in enumerate(filled))


# Sampling


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, 0, 1), (0.6, 9, 1), (2, 0, 0.7), (1.5, 12, 0.8)])
@pytest.mark.parametrize("usual_nucleus", [4, 512])
def test_tokens_are_drawn_as_transformers_warpers_say(monkeypatch, temperature, top_k, top_p, usual_nucleus):
    monkeypatch.setattr(sampling, "USUAL_NUCLEUS", usual_nucleus)
    logits = torch.randn(1, 30, generator=torch.Generator().manual_seed(0))
    warped = transformers.TopKLogitsWarper(top_k or 30)(None, logits / temperature)
    expected = transformers.TopPLogitsWarper(top_p)(None, warped)[0].double().softmax(0)
    draws = choose(logits.repeat(20_000, 1), torch.arange(20_000), Sampling(1, temperature, top_k, top_p=top_p))[0]
    counts = draws.bincount(minlength=30)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], 20_000 * expected[expected > 0]).pvalue > 0.001


def test_rounding_in_the_logits_hardly_changes_a_draw_from_a_long_tail():
    torch.manual_seed(0)
    logits, seeds = torch.randn(400, 50_000), torch.arange(400)
    rounded_otherwise = logits + 1e-4 * torch.randn_like(logits)
    assert torch.equal(choose(logits, seeds, Sampling(1, 1))[0], choose(rounded_otherwise, seeds, Sampling(1, 1))[0])


# The command

QUESTIONS = [row["question"] for row in tiny_models.pairs(7)]
ROWS = [{"id": n, "prompt": text, "price": 1.5, "note": "e\u0301\r\n"} for n, text in enumerate(QUESTIONS)]
ASKED = ["--samples", "2", "--max-tokens", "6", "--temperature", "1.5", "--top-p", "0.9"]


@pytest.fixture
def llama(monkeypatch):
    monkeypatch.setattr(command, "SAMPLES_AT_A_TIME", 6)
    tiny_models.write_rows("rows.jsonl", ROWS)
    return tiny_models.save("llama")


def generated(data, to="out.jsonl", flags=ASKED):
    load("llama").generate(data, to, flags)
    return [json.loads(line) for line in Path(to).read_bytes().splitlines()]


def test_rows_keep_their_order_and_columns_on_any_number_of_processes(llama):
    rows = generated("rows.jsonl")
    assert [{key: row[key] for key in row if key != "generated"} for row in rows] == ROWS
    assert len({text for row in rows for text in row["generated"]}) > 10
    for name, flags in {"ddp": "", "fsdp": "--parallel fsdp"}.items():
        cli("generate llama --data.path rows.jsonl", *ASKED, flags, "--to", name, processes=2)
        assert Path(name).read_bytes() == Path("out.jsonl").read_bytes()


def test_greedy_replies_are_those_of_transformers_and_of_predict(llama):
    plain = transformers.AutoModelForCausalLM.from_pretrained(llama)
    words = transformers.AutoTokenizer.from_pretrained(llama)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    expected = []
    for chat in chats:
        prompt = words.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = plain.generate(**prompt, max_new_tokens=5, suppress_tokens=list(range(len(words), 2100)))
        expected.append(words.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True).lstrip())
    rows = generated("rows.jsonl", flags=["--max-tokens", "5", "--temperature", "0"])
    assert [row["generated"] for row in rows] == [[text] for text in expected]
    for given_as in (QUESTIONS, chats):
        assert load(llama).predict(given_as, max_tokens=5, temperature=0) == expected
    assert load(llama).predict(chats[0], max_tokens=5, temperature=0) == expected[0]


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    "as_row",
    [
        lambda text: text,
        lambda text: {"question": text, "answer": "7"},
        lambda text: {"instruction": text, "input": "", "output": "7"},
        lambda text: {"prompt": [user(text)], "completion": [{"role": "assistant", "content": "7"}]},
        lambda text: {"messages": [user(text)]},
        lambda text: {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "7"}]},
        lambda text: {"prompt": text, "chosen": "7", "rejected": "8"},
        lambda text: {side: [user(text), {"role": "assistant", "content": side}] for side in ("chosen", "rejected")},
    ],
)
def test_every_form_of_a_row_gets_the_same_replies(llama, as_row):
    tiny_models.write_rows("other.jsonl", map(as_row, QUESTIONS))
    expected = [row["generated"] for row in generated("rows.jsonl")]
    assert [row["generated"] for row in generated("other.jsonl", "other-out.jsonl")] == expected


def test_every_kind_of_file_gets_the_same_replies(llama):
    expected = [row["generated"] for row in generated("rows.jsonl")]
    table = pd.DataFrame({"Ask": QUESTIONS, "day": pd.Timestamp("2024-01-02"), "gap": float("nan")})
    table.to_csv("a.csv", index=False, encoding="utf-8-sig")
    table.to_parquet("a.parquet")
    Path("a.txt").write_text(" \r\n\r\n".join(QUESTIONS))
    for name in ("a.csv", "a.parquet", "a.txt"):
        flags = [*ASKED, "--data.prompt-field", "prompt" if name == "a.txt" else "Ask"]
        for _ in range(2):  # The second finds that all is done.
            assert [row["generated"] for row in generated(name, f"{name}.jsonl", flags)] == expected


def test_it_goes_on_from_wherever_a_kill_left_its_file(llama):
    generated("rows.jsonl")
    whole = Path("out.jsonl").read_bytes()
    for size in random.Random(0).sample(range(len(whole)), 6):
        Path("out.jsonl").write_bytes(whole[:size])
        generated("rows.jsonl")
        assert Path("out.jsonl").read_bytes() == whole


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"prompt": "cut', "not valid JSON"),
        ('{"prompt": null, "text": "with the answer"}', "its field prompt is empty"),
        ('{"other": 1}', "no text in a field named prompt"),
        (json.dumps({"prompt": "Say. " * 200}), "and the model sees 96"),
        ('{"prompt": "a", "generated": []}', "named generated already"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "no message to reply to"),
        ("[1]", "line 5"),
    ],
)
def test_a_bad_row_is_named_and_the_rows_before_it_are_kept(llama, line, reason):
    expected = generated("rows.jsonl", "reference.jsonl")
    lines = Path("rows.jsonl").read_text().splitlines()
    Path("bad.jsonl").write_text("\n".join([*lines[:4], line, *lines[5:]]))
    with pytest.raises(UsageError, match=r"bad\.jsonl, line 5") as refusal:
        generated("bad.jsonl")
    assert reason in str(refusal.value) and len(Path("out.jsonl").read_bytes().splitlines()) == 4
    Path("bad.jsonl").write_text("\n".join(lines))
    assert generated("bad.jsonl") == expected


def test_it_adds_only_to_its_own_file_of_the_same_rows_model_and_settings(llama):
    def refused(reason, data="rows.jsonl", to="out.jsonl", flags=ASKED):
        before = Path(to).read_bytes()
        with pytest.raises(UsageError, match=reason):
            generated(data, to, flags)
        assert Path(to).read_bytes() == before

    generated("rows.jsonl")
    refused("not an earlier result", to="rows.jsonl")
    refused("--seed: 0 -> 1", flags=[*ASKED, "--seed", "1"])
    refused("Line 1 of out.jsonl does not answer", tiny_models.write_rows("other.jsonl", ROWS[::-1]))
    refused("Line 4 of out.jsonl does not answer", tiny_models.write_rows("other.jsonl", ROWS[:3]))
    tiny_models.save("llama", seed=1)
    refused("the model")
    tiny_models.save("llama")
    Path("out.jsonl").write_text('{"my": "own"}')
    refused("Line 1 of out.jsonl does not answer")
    refused("would be read as a part", data=".")


def test_a_reply_ends_where_the_model_would_lose_the_start_of_its_prompt(llama):
    tiny_models.write_rows("long.jsonl", [{"prompt": "Say. " * 20}])
    room = 97 - len(load(llama).task.prompter.encode("Say. " * 20))
    assert 1 < room < 50
    cut, shorter, whole = (
        generated("long.jsonl", f"{count}.jsonl", ["--temperature", "0", "--max-tokens", str(count)])
        for count in (90, room - 1, room)
    )
    assert cut == whole != shorter


def test_another_template_can_be_given_and_another_format_cannot(llama):
    cli("generate llama --data.path rows.jsonl --data.chat-template plain --to plain.jsonl", *ASKED)
    plain = [json.loads(line) for line in Path("plain.jsonl").read_bytes().splitlines()]
    assert len(plain) == len(ROWS) and plain != generated("rows.jsonl")
    with pytest.raises(UsageError, match="no rows"):
        generated(tiny_models.write_rows("empty.jsonl", []), "none.jsonl")
    with pytest.raises(UsageError, match="JSON Lines"):
        generated("rows.jsonl", "out.csv")


def test_predict_points_a_file_of_prompts_to_the_command(llama):
    cli("predict llama rows.jsonl", ok=False).refused("accel-trainer generate")
    assert "--top-p" in cli("generate llama --help").stdout
    cli("generate llama --data.path rows.jsonl", ok=False).refused("--to")


def test_the_best_weights_answers_are_kept_with_their_verdicts(run, llama):
    rows = [{"prompt": f"What is {n}?", "response": f"It is {n % 3 // 2}."} for n in range(60)]
    flags = "lm --model.name llama --duration 30 --optim.lr 0.02 --eval.every 10 --sample.tokens 0 --score.answers 8"
    flags += r" --data.val-fraction 0.3 --score.max-tokens 8 --score.pattern (\d) --data.path"
    cli(flags, tiny_models.write_rows("sums.jsonl", rows), "--out", run)
    verdicts = [json.loads(line) for line in (run / "predictions/val.jsonl").read_text().splitlines()]
    assert [verdict["example"] for verdict in verdicts] == list(range(1, 9))
    assert 0 < sum(verdict["correct"] for verdict in verdicts) / 8 == summary(run)["metrics"]["val/exact_match"] < 1
    for verdict in verdicts:
        assert verdict["reference"] == f"It is {verdict['reference_answer']}." and "What is" in verdict["prompt"]
        assert verdict["correct"] == (verdict["answer"] == verdict["reference_answer"])
    wrong = next(verdict for verdict in verdicts if not verdict["correct"])
    assert f"Example {wrong['example']}:" in (run / "report.html").read_text()
