"""W&B's own settings, from its variables and files. Asking wandb would mean importing it, which takes a second."""

import configparser
import logging
import netrc
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlparse

from accel_trainer.config.schema import WandbConfig
from accel_trainer.io.files import user_path

log = logging.getLogger(__name__)


def setting(name: str) -> str | None:
    """A setting's value. As in wandb: a variable comes before the working folder's file, and that before the user's."""
    if value := os.environ.get(f"WANDB_{name.upper()}"):
        return value
    root = user_path(os.environ.get("WANDB_DIR") or ".")
    workspace = root / ".wandb" if (root / ".wandb").exists() else root / "wandb"
    home = user_path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb")
    files = configparser.ConfigParser(interpolation=None)
    for folder in (home, workspace):
        with suppress(configparser.Error, UnicodeError):  # wandb says what is wrong with it.
            files.read(folder / "settings", "utf-8")
    return files.get("default", name, fallback=None)


def wandb_mode(config: WandbConfig) -> str:
    mode: str = config.mode
    if mode == "auto":
        turned_off = os.environ.get("WANDB_DISABLED", "").lower() in ("true", "1")
        mode = "disabled" if turned_off else (setting("mode") or "auto").lower()
    if mode == "disabled":
        return "disabled"
    if mode in ("offline", "dryrun"):
        return "offline"
    if _logged_in():
        return "online"
    if mode == "online":
        log.warning("W&B is not logged in, so it logs offline. Run `wandb login`, or set WANDB_API_KEY.")
    return "offline"


def _logged_in() -> bool:
    if setting("api_key") or setting("identity_token_file"):
        return True
    server = urlparse(setting("base_url") or "https://api.wandb.ai")
    try:
        hosts = netrc.netrc(os.environ.get("NETRC") or str(Path.home() / ".netrc")).hosts
    except (OSError, netrc.NetrcParseError, UnicodeError):
        return False
    return server.netloc in hosts or server.hostname in hosts
