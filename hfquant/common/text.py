"""Escapes untrusted text for terminals, CI logs and Markdown."""

import os
import re
from contextlib import suppress
from pathlib import Path

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_TOKENS = re.compile(
    r"""
      (?:hf|api_org)_[A-Za-z0-9]{34}(?![A-Za-z0-9])  # a user's or an organisation's token
    | hf_oauth_[A-Za-z0-9]{30}[\w.-]*                # a browser login's
    | hf_(?:jwt|oauth)_eyJ[\w.-]+                    # a JSON web token, as trusted publishing gives
    | (?<=Bearer[ ])[\w.~+/=-]{20,}
    | (?<=://)[^/\s@:"\\]*:[^/\s@"\\]+(?=@)          # user:password in a URL
    | (?<=://)[\w.-]{20,}(?=@)                       # a token in the user's place, and not the git of ssh://git@host
    """,
    re.VERBOSE | re.ASCII,
)
_TOKEN_VARIABLES = (
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "HFQUANT_SOURCE_TOKEN",
    "HF_OIDC_ID_TOKEN",
    "ACTIONS_ID_TOKEN_REQUEST_TOKEN",
)
_SHORTEST_TOKEN = 8  # a shorter value is a placeholder such as "none", and masking it would garble ordinary words


def masked(text: str) -> str:
    """Replaces the access tokens in use, and anything of a token's shape, with ***. Nothing else changes."""
    for token in _tokens_in_use():
        text = text.replace(token, "***")
    return _TOKENS.sub("***", text)


def _tokens_in_use() -> list[str]:
    """Returns the user's access tokens, longest first, since one may contain another.

    huggingface_hub's `get_token` is avoided because it may call the Hub.
    """
    from huggingface_hub import constants

    tokens = [os.environ.get(name, "").strip() for name in _TOKEN_VARIABLES]
    with suppress(OSError, ValueError):
        tokens.append(Path(constants.HF_TOKEN_PATH).read_text(encoding="utf-8-sig").strip())
    return sorted((token for token in tokens if len(token) >= _SHORTEST_TOKEN), key=len, reverse=True)


def printable(text: object) -> str:
    """Masks access tokens, and defuses terminal control characters and CI commands such as `::error`."""
    text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], masked(str(text)))
    return re.sub(r"(?m)^([^\S\n]*):(?=:)", r"\1: ", text).replace("##[", "## [")


def markdown(text: object) -> str:
    """Returns the text on one line, escaped so that Markdown shows it literally, even in a table cell."""
    line = " ".join(printable(text).split())
    return re.sub(r"[\\`*_{}\[\]<>|~&$!#@]|:(?=//)|(?<=www)\.", lambda found: f"&#{ord(found[0])};", line)


def code(text: object) -> str:
    """Returns the text as a Markdown code span, with the characters that could end the span replaced."""
    return "`" + " ".join(printable(text).split()).replace("`", "'").replace("|", "¦") + "`"
