"""`predict` as a chat: system prompts, histories, pipes and terminals."""

import io
import json
import os
import pty
import select
import sys
from functools import partial
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from harness import TIMEOUT, Job, Word, cli, summary

from accel_trainer import UsageError, parse, printable
from accel_trainer.tasks.lm.config import LanguageModelConfig
from accel_trainer.tasks.lm.task import LanguageModelTask

#: Its turns end with a marker that is not the end token.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ':' + m.content + '<|stop|>' }}{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)
GREEDY = "--temperature 0 --max-tokens 20"
#: Synthetic chats, in which the reply to "Say." depends on what came before.
CHATS = [
    [("user", "Say."), ("assistant", "What?")],
    [("system", "Yes."), ("user", "Say."), ("assistant", "Yes. Yes.")],
    [("user", "It is 1."), ("assistant", "größe 犬"), ("user", "Say."), ("assistant", "1")],
]


def messages(turns):
    return [{"role": role, "content": content} for role, content in turns]


def save_base(folder, template=TEMPLATE):
    tiny_models.save("llama", folder)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    words.add_tokens([transformers.AddedToken(marker, special=True) for marker in ("<|stop|>", "<|other|>")])
    words.chat_template = template
    words.save_pretrained(folder)
    return folder


def write_chats(path):
    return tiny_models.write_rows(path, [{"messages": messages(chat)} for chat in CHATS])


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatting")
    chats = write_chats(folder / "chats.jsonl")
    flags = "--duration 120 --batch-size 3 --optim.lr 0.02 --eval.every 0 --sample.temperature 0 --score.answers 3"
    places = ["--model.name", save_base(folder / "base"), "--data.path", chats, "--data.val-path", chats]
    environment = {"ACCEL_TRAINER_CACHE": folder / "cache"}
    cli("lm --device cpu --precision fp32", flags, *places, "--out", folder / "run", env=environment)
    return folder / "run"


def read_from(path):
    """As `before`."""
    os.dup2(os.open(path, os.O_RDONLY), 0)
    sys.stdin = os.fdopen(0)


def test_the_marker_that_was_trained_ends_replies_samples_and_answers(tuned):
    assert cli("predict", tuned, "Say. --reply-only", GREEDY).stdout == "What?\n"
    whole = cli("predict", tuned, "Say.", GREEDY).stdout
    assert "Say." in whole and whole.endswith("What?\n")
    assert summary(tuned)["sample"] == "u:Say.<|stop|>a:What?"
    assert summary(tuned)["metrics"]["val/exact_match"] == 1


def test_a_system_prompt_and_a_history_reach_the_model(tuned):
    assert cli("predict", tuned, "Say. --system Yes.", GREEDY).stdout == "Yes. Yes.\n"
    sharegpt = [{"from": "human", "value": "It is 1."}, {"from": "gpt", "value": "größe 犬"}]
    Path("history.json").write_text(json.dumps(sharegpt))
    assert cli("predict", tuned, "Say. --history history.json", GREEDY).stdout == "1\n"


def test_a_history_that_ends_with_a_question_is_answered(tuned):
    Path("history.json").write_text(json.dumps(messages(CHATS[2][:3])))
    assert cli("predict", tuned, "--history history.json", GREEDY).stdout == "1\n"


def test_each_piped_line_is_a_turn_of_one_chat(tuned):
    Path("turns.txt").write_bytes(b"It is 1.\r\n\nSay.")
    assert cli("predict", tuned, GREEDY, before=partial(read_from, "turns.txt")).stdout == "größe 犬\n1\n"


def use_terminal(name):
    """As `before`."""
    terminal = os.open(name, os.O_RDWR | os.O_NOCTTY)
    os.dup2(terminal, 0)
    os.dup2(terminal, 1)
    sys.stdin = os.fdopen(0)


def test_a_chat_on_a_terminal_keeps_its_history_and_ends_on_ctrl_d(tuned):
    keyboard, terminal = pty.openpty()

    def screen_until_invited():
        shown = b""
        while not shown.endswith(b"> "):
            assert select.select([keyboard], [], [], TIMEOUT)[0], shown
            shown += os.read(keyboard, 1024)
        return shown.decode().splitlines()

    before = partial(use_terminal, os.ttyname(terminal))
    job = Job("cli", ["predict", tuned, *GREEDY.split()], before=before, env={"TERM": "dumb"})
    screen_until_invited()
    os.write(keyboard, b"It is 1.\n")
    assert screen_until_invited() == ["It is 1.", "größe 犬", "> "]
    os.write(keyboard, b"Say.\n")
    assert screen_until_invited() == ["Say.", "1", "> "]
    os.write(keyboard, b"\x04")
    result = job.wait()
    os.close(keyboard)
    os.close(terminal)
    assert result.codes == [0] and "Ctrl-D ends" in result.stderr


class Screen(io.StringIO):
    """Shows only what has been flushed."""

    shown = ""

    def flush(self):
        self.shown = self.getvalue()


class InProcess:
    """`predict` on untrained weights, with a record of what the model is fed and of what is shown by then."""

    def __init__(self, flags):
        self.task = LanguageModelTask(parse(LanguageModelConfig, flags.split()))
        self.model = self.task.build_model().eval().requires_grad_(False)
        self.screen = Screen()
        self.fed = []
        self.shown = []
        self.model.register_forward_pre_hook(self._record)

    def _record(self, model, inputs):
        self.fed.append(self.task.tokenizer.decode(inputs[0][0].tolist()))
        self.shown.append(self.screen.shown)

    def predict(self, *argv, piped=""):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "stdout", self.screen)
            patch.setattr(sys, "stdin", io.StringIO(piped))
            self.task.predict(self.model, list(argv))
        return self.screen.shown


def chat_model(template=TEMPLATE):
    return InProcess(f"--model.name {save_base('base', template)} --data.path {write_chats('chats.jsonl')}")


def test_a_reply_is_shown_as_it_is_written_in_whole_characters_without_special_tokens():
    chat = chat_model()
    words = chat.task.tokenizer
    script = iter([*words.encode(" <|other|>a犬").tolist(), words.inner.eos_token_id])

    def follow_script(model, inputs, output):
        output["logits"] = torch.eye(tiny_models.VOCABULARY)[[next(script)]][None]

    chat.model.register_forward_hook(follow_script)
    assert chat.predict("Say.", "--temperature", "0", "--reply-only") == "a犬\n"
    assert chat.shown[-4:] == ["a", "a", "a", "a犬"]  # The last character has three bytes.


def test_a_long_chat_forgets_its_oldest_exchanges_and_keeps_the_system_prompt(caplog):
    chat = chat_model()
    history = [turn for number in range(12) for turn in (("user", f"It is {number}."), ("assistant", "Yes."))]
    Path("history.json").write_text(json.dumps(messages(history)))
    chat.predict("Say.", "--system", "What?", "--history", "history.json", "--max-tokens", "10")
    assert chat.fed[0].startswith("s:What?<|stop|>u:It is ")
    assert chat.fed[0].endswith("u:It is 11.<|stop|>a:Yes.<|stop|>u:Say.<|stop|>a:")
    assert 70 < len(chat.task.tokenizer.encode(chat.fed[0])) <= 96 - 10
    assert f"The oldest {2 * (13 - chat.fed[0].count('u:'))} messages are forgotten" in caplog.text


def test_a_template_that_drops_the_system_prompt_is_named(caplog):
    chat_model().predict("Say.", "--system", "What?", "--max-tokens", "1")
    assert "leaves out the system prompt" not in caplog.text
    forgetful = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    chat_model(forgetful).predict("Say.", "--system", "What?", "--max-tokens", "1")
    assert "leaves out the system prompt" in caplog.text


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("", "There is no prompt"),
        ("Say. --history missing.json", "missing.json"),
        ("Say. --history chats.jsonl", "chats.jsonl is not valid JSON"),
        ("Say. --history number.json", "number.json"),
        ("Say. --history system.json --system Yes.", "has a system prompt already"),
        ("caf\udce9", "not valid UTF-8"),
    ],
)
def test_a_mistake_in_a_chat_is_explained(argv, cause):
    Path("system.json").write_text(json.dumps(messages(CHATS[1])))
    Path("number.json").write_text("7")
    with pytest.raises(UsageError, match=cause):
        chat_model().predict(*argv.split())


def test_a_model_of_plain_text_continues_each_line_apart_and_refuses_what_is_for_chats():
    plain = InProcess("--data.tokenizer byte --model.width 16")
    assert plain.predict("--max-tokens", "1", "--temperature", "0", piped="One\nTwo\n") == "One\\x00\nTwo\\x00\n"
    assert plain.fed == ["One", "Two"]
    for flag in ("--system", "--history"):
        with pytest.raises(UsageError, match=f"{flag} is for a model that was trained on chats"):
            plain.predict("One", flag, "x")


def test_a_pretrained_model_chats_with_no_run():
    folder = save_base("base")
    words = transformers.AutoTokenizer.from_pretrained(folder)
    chat = messages([("system", "Yes."), ("user", "What is 3?")])
    prompt = words.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
    unknown = list(range(len(words), tiny_models.VOCABULARY))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = model.generate(prompt, max_new_tokens=4, do_sample=False, suppress_tokens=unknown)
    printed = cli("predict base", Word("What is 3?"), "--system Yes. --temperature 0 --max-tokens 4").stdout
    assert printed == printable(words.decode(tokens[0, prompt.shape[1] :]).lstrip()) + "\n"
