"""A Modelfile, which gives Ollama the chat template in Go's template language, and the markers that end a reply."""

import json
from collections.abc import Iterable
from typing import Any

MODELFILE = "Modelfile"
SLOT = "@@slot@@"


def modelfile(source: str, tokenizer: Any, stops: Iterable[str], adds_start: bool) -> str | None:
    """For the model at `source`. None if it has no template, or one that does not set each message in fixed text.

    The Go template is made of what the tokenizer's own writes between messages. It has no tools.
    `adds_start` says that Ollama will put the start marker first by itself.
    """
    chat = _between_messages(tokenizer, ["user", "assistant", "user"])
    if chat is None:
        return None
    opening, before_a_reply, after_a_reply, closing = chat
    to_system, after_system, _ = _between_messages(tokenizer, ["system", "user"]) or (opening, "\n\n", closing)
    if adds_start and tokenizer.bos_token:
        opening, to_system = (text.removeprefix(tokenizer.bos_token) for text in (opening, to_system))
    template = (
        "{{ range $i, $m := .Messages }}"
        f'{{{{ if and (eq $i 0) (eq .Role "system") }}}}{_literal(to_system)}'
        f"{{{{ else if eq $i 0 }}}}{_literal(opening)}"
        f'{{{{ else if eq .Role "assistant" }}}}{_literal(before_a_reply)}'
        f"{{{{ else if eq $i 1 }}}}{_literal(after_system)}"
        f"{{{{ else }}}}{_literal(after_a_reply)}{{{{ end }}}}"
        f"{{{{ .Content }}}}{{{{ end }}}}{_literal(closing)}"
    )
    lines = [f"FROM {source}", f'TEMPLATE """{template}"""', *(f'PARAMETER stop "{stop}"' for stop in sorted(stops))]
    return "\n".join(lines) + "\n"


def _between_messages(tokenizer: Any, roles: list[str]) -> list[str] | None:
    messages = [{"role": role, "content": SLOT} for role in roles]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except Exception:  # A template raises what it likes, and there may be none.
        return None
    pieces = text.split(SLOT)
    return pieces if len(pieces) == len(roles) + 1 else None


def _literal(text: str) -> str:
    """As a Go string, in which nothing can end the template or act in it."""
    return "{{ " + json.dumps(text, ensure_ascii=False).replace('\\"', "\\u0022") + " }}" if text else ""
