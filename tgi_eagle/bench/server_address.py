"""Where a server that someone else started is, as `--server NAME=URL` gives it."""

import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from tgi_eagle.core.errors import SetupError


@dataclass(frozen=True)
class ServerAddress:
    name: str
    url: str  # ends in /v1

    @classmethod
    def parse(cls, text: str) -> "ServerAddress":
        """Its errors never quote the URL, which may hold a password."""
        name, _, url = (part.strip() for part in text.partition("="))
        if not url or not re.fullmatch(r"[\w.+-]+", name, re.ASCII):
            raise SetupError("--server takes NAME=URL, with a name of letters, digits and ._+-")
        try:
            parts = urlsplit(url if re.match(r"\w+:/|https?\b[:/]", url) else f"http://{url}")
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise SetupError(f"--server {name}: expected a URL such as http://127.0.0.1:8080")
        root = re.sub(r"(/v1)?(/chat/completions|/completions|/models)?/*$", "", parts.path)
        address = cls(name, f"{parts.scheme}://{parts.netloc}{root}/v1")
        if "@" in parts.netloc or parts.query:
            raise SetupError(
                f"--server {name}: the URL may have no password or query. "
                f"Put a key in {address.key_variable}"
            )
        return address

    @property
    def key_variable(self) -> str:
        """One for each server, so that none is sent another's key."""
        return "TGI_EAGLE_API_KEY_" + re.sub(r"\W", "_", self.name).upper()

    def api_key(self) -> str:
        key = os.environ.get(self.key_variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise SetupError(f"{self.key_variable} has characters that a header cannot hold")
        return key
