"""Make text fit to show or share: no credentials from URLs, and no control characters."""

import re

MASK = "***"
SHORTEST_FRAGMENT = 6  # a shorter piece of a signature reveals little, and may occur by chance

# A password may hold "/" or "@". Digits after the colon are a port.
_USER = re.compile(r"(?<=://)(?:[^/\s:@]*:(?!\d*(?:[/\s]|$))[^\s'\"]*|[^/\s'\"]+)@")
_SIGNATURE = re.compile(r"(?i)([?&][\w.-]*(?:sig|token|key|secret|pass|cred)[\w.-]*=)[^&\s'\"]+")
# Outside the web, a question mark without key=value after it is a glob's wildcard.
_QUERY = re.compile(r"https?://[^?]*\?(.+)|\?([\w.%-]+=.*)")
# C0 but for tab and newline, DEL, C1, and the marks that reorder text from right to left.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_credentials: dict[str, str] = {}  # of the URLs that this process has used, with their stand-ins


def note_credentials(url: str) -> None:
    """Have `redact` hide this URL's credentials even where a message quotes only part of it.

    File systems name a file without its scheme, and a report names it by what follows the last
    slash, which may lie inside a signature.

    Examples
    --------
    >>> note_credentials("s3://me:hunter2@bucket/a.csv")
    >>> redact("me:hunter2@bucket/a.csv is empty")
    '***@bucket/a.csv is empty'
    """
    if (user := _USER.search(url)) and ":" in user[0]:
        _credentials[user[0]] = f"{MASK}@"
    if match := _QUERY.search(url):
        query = match[1] or match[2]
        _credentials[f"?{query}"] = f"?{MASK}"
        if len(tail := query.rpartition("/")[2]) >= SHORTEST_FRAGMENT and tail != query:
            _credentials[tail] = MASK


def redact(text: str) -> str:
    """Put `MASK` in place of the passwords and signatures of any URLs in a text.

    Examples
    --------
    >>> redact("Cannot read https://me:hunter2@example.org/a.csv?sig=c2ln")
    'Cannot read https://***@example.org/a.csv?sig=***'
    """
    for secret in sorted(_credentials, key=len, reverse=True):
        text = text.replace(secret, _credentials[secret])
    return _SIGNATURE.sub(rf"\1{MASK}", _USER.sub(f"{MASK}@", text))


def escape_controls(text: str) -> str:
    r"""Spell out the characters that a terminal would obey.

    Inside a JSON or TOML string, the escapes mean what they replace.

    Examples
    --------
    >>> print(escape_controls("age\x1b[2J"))
    age\u001b[2J
    """
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
