"""The other programs that read our exports. `make readers` installs them beside the environment's own packages."""

import json
import os
import subprocess
import sys
from pathlib import Path

READERS = Path(sys.prefix, "readers")
LLAMA_CPP = READERS / "llama.cpp"
MISSING = None if (READERS / ".installed").exists() else "`make readers` has not been run"


def questions(offset):
    """Synthetic chats. A base learns them with an offset of 0."""
    return [
        [
            {"role": "user", "content": f"What follows {n}?"},
            {"role": "assistant", "content": f"It is {(n + offset) % 8}."},
        ]
        for n in range(8)
    ]


def in_transformers_4(function, *arguments):
    """Call a function of in_transformers_4.py."""
    script = Path(__file__).with_name("in_transformers_4.py")
    path = os.pathsep.join(map(str, [READERS / "transformers4", LLAMA_CPP / "gguf-py", script.parent.parent]))
    done = subprocess.run(
        [sys.executable, script, function, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def answers(model, tokenizer):
    """Each question's tokens, greedy reply, and that reply's log-probabilities."""
    found = []
    for question, _ in questions(0):
        prompt = tokenizer.apply_chat_template(
            [question], add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )["input_ids"]
        output = model.generate(
            input_ids=prompt, max_new_tokens=12, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        reply = tokenizer.decode(output.sequences[0, prompt.shape[1] :], skip_special_tokens=True)
        likeliest = [logits.log_softmax(-1).max().item() for logits in output.logits]
        found.append({"prompt": prompt[0].tolist(), "reply": reply.strip(), "log_probabilities": likeliest})
    return found
