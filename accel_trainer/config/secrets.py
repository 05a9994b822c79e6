"""Keeping keys, tokens and passwords out of all that a run writes or sends. They come from the command each time."""

import re
from collections.abc import Mapping
from typing import Any

MASK = "***"
SHORTEST_SECRET = 4  # A shorter value would be found all over other text.

#: A `pad_token` is no secret, and nor is a `sort_key`.
_SECRET_NAME = re.compile(
    r"(^|[._-])(api[_-]?keys?|secrets?|password|passwd|pass|pwd|passphrase|credentials?|authorization)([_-]key)?$"
    r"|(^|[._-])(access|secret|private|license|account|aws|auth|service|subscription|encryption|signing|wandb|openai"
    r"|anthropic|gemini|google|azure|cohere|mistral|kaggle|comet|neptune|roboflow|hf)[_-]key([_-]id)?$"
    r"|(^|\.|(hf|hub|huggingface|api|auth|access|bearer|refresh|session|oauth|github|gitlab|wandb|slack|bot|comet"
    r"|neptune|mlflow|telegram|discord|jwt|sas|user|service|secret)[_-])token$",
    re.IGNORECASE,
)
_PASSWORD_IN_A_URL = re.compile(r"(://[^/:@\s]*:)(?!\d+/)[^@\s]*(?:@[^@/\s]*)*@|(://)[^/:@\s]{16,}@")
_KEY_IN_A_QUERY = re.compile(
    r"([?&][\w-]*(?:key|token|secret|signature|sig|credential)=|\b(?:password|pwd)=)[^&;\s]+", re.IGNORECASE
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
    """The text with its URLs' passwords and keys, and each of `secrets`, masked."""
    for secret in sorted((secrets or {}).values(), key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, MASK)
    text = _PASSWORD_IN_A_URL.sub(lambda found: f"{found[1] or found[2]}{MASK}@", text)
    return _KEY_IN_A_QUERY.sub(rf"\1{MASK}", text)


def secrets_among(settings: Mapping[str, Any]) -> dict[str, str]:
    """The settings, by dotted name, that are secret as a whole."""
    return {key: value for key, value in settings.items() if isinstance(value, str) and masked(value, key) == MASK}


def lacking_their_secrets(settings: Mapping[str, Any]) -> list[str]:
    """The names of those that came masked from a stored run."""
    texts = {key: value for key, value in settings.items() if isinstance(value, str)}
    return [
        key for key, value in texts.items() if MASK in value and masked(value.replace(MASK, "x" * 16), key) == value
    ]
