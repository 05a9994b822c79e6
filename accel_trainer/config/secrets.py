"""Keeping keys, tokens and passwords out of all that a run writes or sends. They come from the command each time."""

import re
from collections.abc import Mapping
from typing import Any

MASK = "***"
SHORTEST_SECRET = 4  # A shorter value would be found all over other text.

#: A bare "token" is one, but a language model's pad_token is not.
_SECRET_NAME = re.compile(
    r"(^|[._])(api_?key|secret|password|passwd|passphrase|credentials?|authorization)($|_key$)"
    r"|(^|[._])(access|secret|private|license|account|wandb|openai|aws|auth)_key(_id)?$"
    r"|(^|\.|(hf|hub|api|auth|access|bearer|refresh|session|github|wandb|slack)_)token$",
    re.IGNORECASE,
)
_PASSWORD_IN_A_URL = re.compile(r"(://[^/:@\s]*:)[^/\s]+(@)|(://)[^/:@\s]{16,}(@)")
_KEY_IN_A_QUERY = re.compile(
    r"([?&][\w-]*(?:key|token|secret|password|signature|sig|credential)=)[^&\s]+", re.IGNORECASE
)


def masked(value: Any, name: str = "") -> Any:
    """Settings, at any depth, without their secrets."""
    if isinstance(value, Mapping):
        return {key: masked(each, str(key)) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [masked(each, name) for each in value]
    if not isinstance(value, str) or not value:
        return value
    return MASK if _SECRET_NAME.search(name) else masked_text(value)


def masked_text(text: str, secrets: Mapping[str, str] | None = None) -> str:
    """Without the passwords and keys in its URLs, nor any of `secrets`."""
    for secret in sorted((secrets or {}).values(), key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, MASK)
    text = _PASSWORD_IN_A_URL.sub(lambda found: f"{found[1] or found[3]}{MASK}@", text)
    return _KEY_IN_A_QUERY.sub(rf"\1{MASK}", text)


def secrets_among(settings: Mapping[str, Any]) -> dict[str, str]:
    """Of settings by dotted name, those that are secret as a whole."""
    return {key: value for key, value in settings.items() if isinstance(value, str) and masked(value, key) == MASK}


def lacking_their_secrets(settings: Mapping[str, Any]) -> list[str]:
    """The names of those that came masked from a stored run."""
    texts = {key: value for key, value in settings.items() if isinstance(value, str)}
    return [
        key for key, value in texts.items() if MASK in value and masked(value.replace(MASK, "x" * 16), key) == value
    ]
