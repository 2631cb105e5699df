"""Keeping credentials out of what we record and share.

`redact` replaces only sure matches, since it works on training data. `without_secrets` also goes by names,
for settings and errors.
"""

import re
from collections.abc import Mapping
from typing import Any

from cope_data._util.hashing import digest

HIDDEN = "[hidden]"

_KEY_FORMS = (
    r"sk-(?:(?:proj|ant|svcacct|admin|or|lf|live|test)-[\w-]{16,}|(?:\w{1,12}-)?[A-Za-z0-9]{20}[\w-]*)",
    r"(?:hf|gh[pousr]|gsk|r8|npm|whsec)_[A-Za-z0-9]{30,}",
    r"(?:xai|pplx|csk|tvly(?:-dev|-prod)?)-[A-Za-z0-9]{30,}",
    r"(?:github_pat_|glpat-|nvapi-|pypi-AgE|GOCSPX-|lsv2_[ps][tk]_|wandb_v1_|pcsk_)[\w-]{20,}",
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",
    r"(?:xox[abeprs]|xapp)-\d[A-Za-z0-9-]{10,}",
    r"(?:dapi|do[opr]_v1_|shp(?:at|ca|pa|ss)_|sbp_|sk_)[0-9a-f]{32,}",
    r"fw_[A-Za-z0-9]{22,}",
    r"AccountKey=[A-Za-z0-9+/]{86}==",  # Azure Storage
    r"hooks\.slack\.com/services/T\w+/B\w+/\w{20,}",
    r"A[KS]IA[A-Z0-9]{16}\b",
    r"AIza[\w-]{30,}",
    r"ya29\.[\w.-]{20,}[\w-]",
    r"SG\.[\w-]{20,}\.[\w-]{30,}",
    r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}",  # a signed JWT
)
_KEY = "|".join(_KEY_FORMS)
# Text is often JSON inside JSON, so each pattern allows for escapes, and none cuts a string or an escape.
_WORD_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?<=\[\dm)|(?<=[\[;]\d\dm))"
_PEM_LINE = r"-----{} [A-Z0-9 ]{{0,20}}PRIVATE KEY(?: BLOCK)?-----"
_PEM_BEGIN, _PEM_END = _PEM_LINE.format("BEGIN"), _PEM_LINE.format("END")
_BREAK = r"(?:\s|\\++[nrt])"
_PEM_BODY = rf'(?:(?!-----)[^"\\]|\\++[nrt/]|\\*+"(?:[+,]|{_BREAK})*+\\*+")++'
_PEM_CUT_SHORT = rf"(?:(?:{_BREAK}|\d{{1,6}}\b|[\w-]+: [\w,-]+)*+(?:[A-Za-z0-9+/=]|\\++/){{16,}}+)+"
_TOKEN = r"[\w.~+/-]"
_SURE = re.compile(
    rf"""{_WORD_START}(?P<key>{_KEY})
    |(?P<private_key>(?-x:{_PEM_BEGIN}(?:(?=[^-]{{0,200}}\w){_PEM_BODY}{_PEM_END}|{_PEM_CUT_SHORT})))
    |{_WORD_START}(?i:bearer)[ \t]+(?P<bearer_token>
        (?:(?={_TOKEN}*\d){_TOKEN}{{11,}}[\w+/-]|[A-Za-z]{{20}}(?:{_TOKEN}*[\w+/-])?)=*)
    |(?i:authorization)[\\"':=\ ]{{1,12}}Basic\ (?P<basic_login>[A-Za-z0-9+/]{{12,}}=*)
    |(?i:secret_?access_?key)[\\"']*\s*[=:]\s*[\\"']*(?P<aws_key>[A-Za-z0-9+/]{{40}})
    |:(?:\\*/){{2}}[^\s/:"\\\[]{{0,256}}:(?!\$\{{|\$[A-Z_]+@|[{{<\[]|%[s(]|\*+@|\d+[?\#,;')|])
        (?P<url_password>[^\s/"\\]{{1,256}})(?=@[\w\[])""",
    re.X | re.A,
)
_NAMES = {
    "key": "API key",
    "aws_key": "API key",
    "private_key": "private key",
    "bearer_token": "bearer token",
    "basic_login": "password",
    "url_password": "URL password",
}
SUSPECT_FORMS = (
    f"(?-u:{_KEY})",
    "(?i-u:bearer|basic |secret_?access_?key)",
    r"PRIVATE KEY|:(?:\\*/){2}[^ /]*@",
)
"""Searched for one at a time, each has few enough openings for SIMD, which halves the time."""
SUSPECT = "|".join(SUSPECT_FORMS)
"""For polars, which is far faster: it matches any text in which `redact` finds something, and its JSON."""

_PROVIDERS = (
    "openai|anthropic|claude|azure|aws|gcp|google|gemini|hf|huggingface|wandb|together|groq|openrouter"
)
_CREDENTIAL_NAME = (
    rf"[\w-]*(?:(?:api|secret|access|private|auth|license|subscription|master|account|{_PROVIDERS})[_-]?key"
    r"|secret|passw(?:or)?d|passphrase|authorization|(?:api|access|auth|refresh)token"
    r"|(?<![a-z])(?<![be]os_)(?<!pad_)(?<!unk_)(?<!sep_)(?<!end_)(?<!stop_)(?<!mask_)(?<!start_)token)"
)
_RANDOM_VALUE = r"(?=[\w.+/=-]*\d)(?=[\w.+/=-]*[a-z0-9]{12})[\w.+/=-]{16,}"
_ASSIGNED = r"""["']?\s*[=:]\s*["']?"""
_NAMED_IN_TEXT = re.compile(
    rf"""(?<=://)[^/\s@]+(?=@)|\bsk-[\w*-]{{12,}}|(?<=Bearer\ )\S+
    |(?P<name>\b{_CREDENTIAL_NAME}{_ASSIGNED}|(?<![a-z])key{_ASSIGNED}(?={_RANDOM_VALUE}))
    (?!Bearer\ )[^\s&"',]+""",
    re.I | re.X,
)


def find_secrets(text: str) -> list[tuple[str, str]]:
    """Each sure match: its sort, such as `API key`, and the secret itself."""
    return [(_NAMES[name], found[name]) for found in _SURE.finditer(text) if (name := found.lastgroup)]


def redact(text: str) -> tuple[str, int]:
    """The text with its sure matches replaced, and their number.

    Those are providers' key forms, private keys, bearer tokens and the passwords in URLs.
    """
    return _SURE.subn(lambda found: text[found.start() : found.start(found.lastgroup or 0)] + HIDDEN, text)


def without_secrets(value: Any) -> Any:
    """Settings or an error's text as plain JSON values, less keys, tokens and the passwords in URLs."""
    if isinstance(value, Mapping):
        return {str(name): _setting_without_secrets(str(name), item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item) for item in value]
    if value is None or isinstance(value, bool | int | float):
        return value
    return _NAMED_IN_TEXT.sub(lambda found: (found["name"] or "") + HIDDEN, redact(str(value))[0])


def _setting_without_secrets(name: str, value: Any) -> Any:
    if re.fullmatch(_CREDENTIAL_NAME, name, re.I):
        return HIDDEN
    recorded = without_secrets(value)
    if name.lower().endswith("key") and re.fullmatch(_RANDOM_VALUE, str(recorded), re.I):
        # A credential or a cache's key, for all we know. The digest gives nothing away, yet shows a change.
        return f"[hidden {digest(value)[:8]}]"
    return recorded
