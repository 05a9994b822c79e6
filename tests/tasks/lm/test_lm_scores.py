"""Multiple-choice accuracy and exact match, on synthetic questions."""

import csv
import json
import math
import random
from importlib import import_module
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from harness import ROOT, Word, cli, real_data, series, summary, weights
from tiny_models import write_rows
from tokenizers import processors

from accel_trainer import UsageError, parse
from accel_trainer.tasks.lm.config import DecoderConfig, LanguageModelConfig
from accel_trainer.tasks.lm.models.decoder import Decoder
from accel_trainer.tasks.lm.readers.questions import read_questions
from accel_trainer.tasks.lm.scoring.exact_match import answer_in
from accel_trainer.tasks.lm.task import LanguageModelTask

PAIRS = "--data.prompt-field question --data.response-field answer"
OWN_MODEL = """
import torch.nn.functional as F
from torch import nn

class Mean(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.table = nn.Embedding(vocab_size, vocab_size)

    def forward(self, input_ids, labels):
        logits = self.table(input_ids).cumsum(1)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}

class Mute(Mean):
    def forward(self, input_ids, labels):
        return {"loss": super().forward(input_ids, labels)["loss"]}
"""


def task_for(flags):
    return LanguageModelTask(parse(LanguageModelConfig, flags.split()))


def synthetic_questions(count):
    draw = random.Random(0)
    words = ["It", "is", "Yes.", "What", "and", "Say.", "12", "7", "größe", "no"]

    def phrase(most):
        return " ".join(draw.choices(words, k=draw.randint(1, most)))

    rows = []
    for _ in range(count):
        choices = [phrase(3) for _ in range(draw.randint(2, 5))]
        rows.append({"query": phrase(6), "choices": choices, "gold": draw.randrange(len(choices))})
    return rows


# Multiple choice


@pytest.mark.parametrize(("kind", "adds_start"), [("llama", True), ("gpt2", False), ("mamba", False)])
def test_choices_are_scored_as_lm_evaluation_harness_scores_them(kind, adds_start, monkeypatch, caplog):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = import_module("lm_scores")
    tiny_models.save(kind)
    if adds_start:
        words = transformers.AutoTokenizer.from_pretrained(kind)
        words.add_special_tokens({"bos_token": "<s>"})
        start = [("<s>", words.bos_token_id)]
        words.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
        words.save_pretrained(kind)
    assert bool(task_for(f"--model.name {kind}").tokenizer.start) == adds_start

    awkward = ["What is ", "What is\n", "What is  \n ", "<s>What is", "Cafe\u0301 is", "What is 3 and 4? " * 30]
    rows = synthetic_questions(36)
    rows += [{"query": query, "choices": ["It is 7.", " Yes.", "\nno ", "ß"], "gold": 1} for query in awkward]
    rows += [{"query": "What is", "choices": ["Yes.", "Yes."], "gold": gold} for gold in (0, 0, 1)]
    file = write_rows(Path("questions.jsonl"), rows)
    ours = benchmark.our_scores(kind, file)
    theirs = benchmark.harness_scores(kind, file, batch_size=1)

    assert benchmark.largest_difference(ours, theirs) < 1e-4
    assert (ours.accuracy, ours.accuracy_norm) == (theirs.accuracy, theirs.accuracy_norm)
    assert ours.accuracy != ours.accuracy_norm
    assert ("1 question(s) lose their start" in caplog.text) == (kind != "mamba")


def test_the_built_in_decoder_chooses_within_its_context(run):
    Path("a.txt").write_text("".join(f"{row['query']} {' '.join(row['choices'])}\n" for row in synthetic_questions(60)))
    rows = synthetic_questions(40)
    write_rows("questions.jsonl", rows)
    flags = "lm --data.path a.txt --data.context 24 --model.width 16 --duration 8 --sample.tokens 0 --precision fp32"
    result = cli(flags, "--score.choices questions.jsonl --out", run)
    assert "lose their start, to fit 24 tokens" in result.output

    characters = json.loads((run / "best/vocabulary.json").read_text())["characters"]
    model = Decoder(DecoderConfig(width=16), len(characters), context=24).eval()
    model.load_state_dict(weights(run, "best"))

    def log_likelihood(query, choice):
        tokens = torch.tensor([characters.index(character) for character in f"{query} {choice}"][-25:])
        log_probs = model(tokens[None, :-1])["logits"][0].log_softmax(-1).gather(1, tokens[1:, None])
        return log_probs[-len(choice) - 1 :].sum().item()

    right = right_per_character = 0
    for row in rows:
        values = torch.tensor([log_likelihood(row["query"], choice) for choice in row["choices"]])
        right += int(values.argmax()) == row["gold"]
        right_per_character += int((values / torch.tensor(list(map(len, row["choices"])))).argmax()) == row["gold"]
    metrics = summary(run)["metrics"]
    assert (metrics["val/choice_accuracy"], metrics["val/choice_accuracy_norm"]) == (
        right / 40,
        right_per_character / 40,
    )


def test_a_model_that_gives_nan_gets_no_accuracy():
    write_rows("questions.jsonl", [{"query": "Q", "choices": ["a", "b"], "gold": 0}])
    (validation,) = task_for("--score.choices questions.jsonl --data.tokenizer byte").extra_validation()
    assert math.isnan(validation.evaluator().compute([{0: [math.nan, math.nan]}, {}])["choice_accuracy"])
    accuracies = [validation.evaluator().compute([{0: pair}])["choice_accuracy"] for pair in ([-1, -2], [-2, -1])]
    assert accuracies == [1, 0]


COLOURS = ["red", "green", "blue"]


@pytest.mark.parametrize(
    "row",
    [
        {"query": "Sky?", "choices": COLOURS, "gold": 2},
        {"ctx": "Sky?", "endings": COLOURS, "label": "2"},
        {"question": "Sky?", "options": COLOURS, "answer": "C"},
        {"question": "Sky?", "options": COLOURS, "answer": "c"},
        {"question": "Sky?", "choices": COLOURS, "answer": "blue"},
        {"question": "Sky?", "choices": {"text": COLOURS, "label": ["A", "B", "C"]}, "answerKey": "C"},
        {"question": "Sky?", "choices": {"text": COLOURS, "label": ["3", "2", "1"]}, "answerKey": "1"},
        {"question": "Sky?", "choices": [{"text": text, "label": text[0]} for text in COLOURS], "answerKey": "b"},
        {"question": "Sky?", "options": dict(zip("ABC", COLOURS, strict=True)), "answer": "blue"},
        {"question": "Sky?", "A": "red", "B": "green", "C": "blue", "D": "", "answer": "C"},
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_the_usual_layouts_give_the_same_question(row, suffix, caplog):
    row = row | {"id": "q1"}
    file = f"questions.{suffix}"
    if suffix == "jsonl":
        write_rows(file, [row])
    elif suffix == "parquet":
        import_module("pandas").DataFrame([row]).to_parquet(file)
    else:
        with Path(file).open("w", newline="") as opened:
            cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
            csv.writer(opened).writerows([row, cells])
    (question,) = read_questions(file)
    assert (question.text, question.choices, question.gold) == ("Sky?", COLOURS, 2)
    assert "these fields are not used: id." in caplog.text


@pytest.mark.parametrize(("other_answer", "golds"), [(0, [1, 0]), (7, [2, 0])])
def test_other_rows_settle_whether_a_number_is_an_index_or_a_choice(other_answer, golds):
    rows = [{"query": "Q", "choices": [3, 2, 1], "gold": 1}, {"query": "Q", "choices": [7, 8], "gold": other_answer}]
    assert [question.gold for question in read_questions(write_rows("q.jsonl", rows))] == golds


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"choices": ["1", "0"]}, "may be an index from 0 or a choice's text"),
        ({"gold": 2}, "'2' is none of the 2 choices"),
        ({"gold": -1}, "'-1' is none of the 2 choices"),
        ({"gold": "B"}, "is a letter, but in the rows before it is an index"),
        ({"gold": [0, 1]}, "`gold` must be one text or number"),
        ({"gold": True}, "`gold` must be one text or number"),
        ({"gold": None}, "needs one of the fields gold, answer"),
        ({"label": 0}, "`gold` and `label` differ"),
        ({"question": "Another"}, "`query` and `question` differ"),
        ({"query": " "}, "`query` is empty"),
        ({"choices": ["a", ""]}, "a choice is empty"),
        ({"choices": ["a"]}, "two choices or more"),
        ({"choices": "a, b"}, "must be a JSON list"),
        ({"choices": {"text": ["a", "b"], "label": ["A"]}}, "of one length"),
        ({"choices": {"text": ["a", "b"], "label": ["1", "1"]}}, "the same label"),
        ({"choices": ["a", "b" * 70]}, "a choice has 71 tokens, and the model takes 64"),
    ],
)
def test_a_doubtful_question_is_refused_by_file_and_line(change, cause):
    row = {"query": "Q", "choices": ["0", "1"], "gold": 1}
    write_rows("q.jsonl", [row, row | change])
    with pytest.raises(UsageError, match=f"q.jsonl, line 2: .*{cause}"):
        task_for("--score.choices q.jsonl --data.tokenizer byte").extra_validation()


def test_arc_easy_is_read_as_it_is_written():
    path = real_data("text/arc_easy.jsonl")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    read = [{"query": each.text, "choices": each.choices, "gold": each.gold} for each in read_questions(str(path))]
    assert read == rows


# Exact match


@pytest.mark.parametrize(
    ("pattern", "reply", "reference", "same"),
    [
        (None, " It is\n 7. ", "It is 7.", True),
        (None, "it is 7.", "It is 7.", False),
        (None, "007", "7", False),
        (None, "<think>8?</think>\n7", "7", True),
        ("#### (.+)", "So\n#### $1234.00.", "Thus\n#### 1,234", True),
        ("#### (.+)", "#### 1,2", "#### 12", False),
        ("#### (.+)", "#### -5", "#### 5", False),
        ("#### (.+)", "#### 10", "#### 100", False),
        ("#### (.+)", "12", "#### 12", False),
        (r"\d*", "3 and 4 make 7 now", "It is 7.", True),
        (r"\d*", "It is 8.", "It is 7.", False),
        (r"is (\w+)|= (\w+)", "x = y", "It is y", True),
        (r"(?s)\A.*?#### (\d+)", "#### 7\nNext:\n#### 9", "#### 7", True),
    ],
)
def test_what_counts_as_the_same_answer(pattern, reply, reference, same):
    assert answer_in(reference, pattern) is not None
    assert (answer_in(reply, pattern) == answer_in(reference, pattern)) == same


def test_the_manuals_pattern_finds_every_answer_of_gsm8k():
    for line in real_data("text/gsm8k_2000.jsonl").read_text().splitlines():
        reference = json.loads(line)["answer"]
        assert answer_in(reference, "#### (.+)") == int(reference.split("####")[1].replace(",", ""))


def test_the_last_reply_is_compared_with_what_transformers_generates():
    """The replies run past --data.context, which must not cut what a pretrained model sees."""
    folder = tiny_models.save("llama")
    words = transformers.AutoTokenizer.from_pretrained(folder)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    unknown = list(range(len(words), tiny_models.VOCABULARY))
    rows = []
    expected = []
    for row in tiny_models.pairs(5):
        chat = [("user", "Say."), ("assistant", "Yes."), ("user", row["question"])]
        messages = [{"role": role, "content": content} for role, content in chat]
        prompt = words.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
        tokens = plain.generate(prompt, max_new_tokens=30, do_sample=False, suppress_tokens=unknown)
        expected.append(words.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True))
        rows.append({"messages": [*messages, {"role": "assistant", "content": "7"}]})
    write_rows("chats.jsonl", rows)
    flags = f"--model.name {folder} --data.path chats.jsonl --data.val-path chats.jsonl --data.context 66"
    task = task_for(f"{flags} --score.answers 4 --score.max-tokens 30")
    evaluator = task.extra_validation()[0].evaluator()
    evaluator.update(task.build_model().eval().requires_grad_(False), [0, 1, 2, 3])
    verdicts = sorted(evaluator.state())
    assert {verdict.example: verdict.reply for verdict in verdicts} == dict(enumerate(expected[:4], 1))
    problems = evaluator.score.problems
    assert max(len(problem.prompt) for problem in problems) + 30 > 66
    assert {problem.reference for problem in problems} == {"7"}
    judged = list(map(evaluator.score._judged, problems, ["7", "77", "", " 7"]))
    assert evaluator.compute([judged[:2], [], judged[2:]]) == {"exact_match": 0.5}


def test_references_that_cannot_be_compared_are_left_out_and_counted(caplog):
    answers = ["So #### 1", "No mark", "#### 2" + " and on" * 9, "Thus it is #### 3", "None"]
    write_rows("rows.jsonl", [{"question": "Q", "answer": answer} for answer in answers])
    flags = f"--data.path rows.jsonl --data.val-path rows.jsonl {PAIRS} --data.context 32 --score.max-tokens 12"
    (validation,) = task_for(f"{flags} --score.answers 9 --score.pattern ####(.+)").extra_validation()
    assert len(validation.dataset) == 2
    for warning in (
        "there are only 5 validation examples",
        "scores 2 of 5 references",
        "2 do not match --score.pattern (the first is validation example 2)",
        "1 were truncated to --data.context (the first is validation example 3)",
        "1 reference(s) are longer than --score.max-tokens 12",
    ):
        assert warning in caplog.text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"--data.path rows.jsonl {PAIRS} --score.answers 2 --score.pattern ####", "do not match --score.pattern"),
        (f"--data.path rows.jsonl {PAIRS} --score.answers 2 --data.val-fraction 0", "needs validation examples"),
        ("--data.path rows.jsonl --data.format text --score.answers 2", "a prompt and a reply"),
        (f"--data.path lines.jsonl {PAIRS} --score.answers 2", "several lines"),
        (f"--data.path rows.jsonl {PAIRS} --score.answers 2 --model.name mine.py:Mute", "also return `logits`"),
        (f"--data.path rows.jsonl {PAIRS} --score.choices q.jsonl --model.name mine.py:Mute", "only a mean loss"),
        (f"--data.path rows.jsonl {PAIRS} --score.choices mine.py", "is plain text"),
    ],
)
def test_a_score_that_cannot_be_had_is_refused_before_the_model_is_built(flags, cause):
    Path("mine.py").write_text(OWN_MODEL)
    write_rows("rows.jsonl", tiny_models.pairs(30))
    write_rows("lines.jsonl", [{"question": f"Q{number}", "answer": "One\nTwo"} for number in range(30)])
    write_rows("q.jsonl", synthetic_questions(2))
    with pytest.raises(UsageError, match=cause):
        task_for(flags).extra_validation()


# In a run


def write_parity_task():
    """Whether a number is odd, as pairs and as questions. Some validation rows are wrong, so no score reaches 1."""
    parity = ["even", "odd"]
    rows = [{"question": "Say. " * (n % 3) + f"is {n % 10}", "answer": f"It is {parity[n % 2]}."} for n in range(40)]
    write_rows("train.jsonl", rows)
    write_rows("val.jsonl", rows[:15] + [row | {"answer": "So it is neither."} for row in rows[15:20]])
    questions = [{"query": f"is {n}\nIt is", "choices": parity, "gold": n % 2} for n in range(10)]
    write_rows("questions.jsonl", questions + synthetic_questions(9))


def test_the_scores_choose_the_best_weights_and_are_the_same_on_any_number_of_processes(tmp_path):
    write_parity_task()
    flags = (
        f"lm --data.path train.jsonl --data.val-path val.jsonl {PAIRS} --model.width 16 --precision fp32 --duration 40",
        "--eval.every 10 --eval.at-start --sample.tokens 0 --optim.name adamw --optim.lr 0.02 --eval.batch-size 3",
        "--score.choices questions.jsonl --score.answers 19 --score.max-tokens 16 --eval.metric exact_match",
        "--score.pattern",
        Word(r"is (\w+)"),
    )
    alone, sharded = tmp_path / "alone", tmp_path / "sharded"
    assert "right: 'It is even.', for 'It is even.'" in cli(*flags, "--out", alone).output
    cli(*flags, "--parallel fsdp --out", sharded, processes=2)

    matches = series(alone, "val/exact_match")
    assert matches[0] == 0 and max(matches.values()) == 15 / 19
    assert summary(alone)["best_step"] == max(matches, key=matches.get)
    evaluated = json.loads(cli("evaluate", alone, processes=3).stdout)
    for name in ("val/exact_match", "val/choice_accuracy", "val/choice_accuracy_norm"):
        assert series(sharded, name) == series(alone, name)
        assert evaluated[name] == summary(alone)["metrics"][name]


def test_a_lora_run_under_fsdp_begins_with_the_scores_of_its_base_model(run):
    write_parity_task()
    folder = tiny_models.save("llama")
    scores = "--score.choices questions.jsonl --score.answers 5 --score.max-tokens 6 --precision fp32"
    base = cli("evaluate", folder, f"--data.path val.jsonl {PAIRS}", scores)
    flags = (
        f"--data.path train.jsonl --data.val-path val.jsonl {PAIRS} --model.lora-rank 2 --duration 2 --parallel fsdp"
    )
    tuned = cli("lm --model.name", folder, flags, scores, "--eval.metric choice_accuracy --out", run, processes=2)
    assert summary(run)["initial_metrics"] == pytest.approx(json.loads(base.stdout), rel=1e-4)
    assert {"val/choice_accuracy", "val/exact_match"} <= summary(run)["initial_metrics"].keys()
    shown = [line for line in base.stderr.splitlines() if line.startswith("  wrong: ")]
    assert len(shown) == 3 and all(line in tuned.output for line in shown)


def test_fields_may_be_in_any_letter_case_and_an_index_may_end_in_point_zero():
    Path("q.csv").write_text("Question,a,b,ANSWER\nWhy?,red,blue,1.0\n")
    assert [question[1:] for question in read_questions("q.csv")] == [("Why?", ["red", "blue"], 1)]
