"""Find, by pattern, the credentials within a shell line or an argument. Text that is trained on never comes here."""

import re
from collections.abc import Callable, Iterator

from hftrain.config.roles import is_credential, looks_generated
from hftrain.config.urls import SECRET_IN_PATH, is_secret_login, is_secret_parameter, split_url

Span = tuple[int, int]
"""Where a credential starts and ends."""

URL = re.compile(r"""(?<![a-z0-9+.-])[a-z][a-z0-9+.-]*://(?:[\w.%-]+:[^\s@",]*@)?[^\s'"]*[^\s'".,:;)]""", re.IGNORECASE)
_BARE_LOGIN = re.compile(r"""(?<![^\s'"=])(?!mailto:)[\w.-]+:(?P<value>[^\s@/]{1,256})@(?!sha256)[\w.-]+(?::\d|/)""")
_BEARER = re.compile(r"\b(?i:bearer) +(?P<value>[\w.~+/=-]{12,})")
# In a link, a form's body or a connection string.
_PARAMETER = re.compile(
    r"""(?:(?<=[?&;#])|^(?=[^\s&;]*[&;]\w+=))(?P<name>[\w.-]+)=(?P<value>[^\s?&;#'"]*[^\s?&;#'".,:)])"""
)
_PLACEHOLDER = re.compile(r"([\w{}-]+:)?(<.*|\{\w*\}|\$\{?[A-Z_]+\}?)")

_WORD = r"""(?P<value>'[^']*'|\\?"[^"]*"|[^\s'";&|]+)"""
_SCHEME = r"(?:(?i:bearer|basic|token) +)?"
# Patterns with a name only look ahead, because a harmless value may hold a secret one: --data "password=...".
_HEADER = re.compile(rf"""(?:^|(?<=['"]))(?=(?P<name>[\w-]+): *{_SCHEME}(?P<value>[^'"\n]+))""")
_IN_SHELL = (
    _HEADER,
    re.compile(rf"""(?<![\w/$-])(?<!\$\{{)(?=-*(?P<name>\w[\w-]*)(?:=|\\?['"]?: *){_SCHEME}{_WORD})"""),
    re.compile(rf"(?<!\S)(?=--?(?P<name>\w[\w-]*) +{_WORD})"),
    re.compile(rf"""(?<!\S)(?:-u *|--(?:proxy-)?user[= ]+)(?!\d+:\d+\s)['"]?[\w.@${{}}-]*:{_WORD}"""),
    re.compile(rf"\bwandb +login(?: +--[\w-]+(?:[= ]http\S+)?)* +{_WORD}"),
    re.compile(rf"\b(?:sshpass +-p *|login\b[^;&|\n]*? -p +|mysql\w* (?:[^;&|\n]*? )?-p){_WORD}"),
    _BARE_LOGIN,
    _BEARER,
)
_NO_VALUE = re.compile(r"([\w-]+[ =])?([$`]|<redacted).*|--.*|(bearer|basic|token) *", re.IGNORECASE | re.DOTALL)


def spans_in_shell_line(line: str) -> Iterator[Span]:
    """Headers, options and assignments. `$NAME` is no credential."""

    def is_secret(name: str | None, value: str) -> bool:
        value = value.strip("\\'\"")
        return not _NO_VALUE.fullmatch(value) and (name is None or is_credential(name, value))

    for pattern in _IN_SHELL:
        yield from _spans(pattern, line, is_secret)


def spans_in_argument(text: str) -> Iterator[Span]:
    """Logins, parameters and headers. The rest may be prose, so `?key=billing` and `Bearer shares` are kept."""
    for url in URL.finditer(text):
        parts = split_url(url[0])
        if is_secret_login(parts) and not _PLACEHOLDER.fullmatch(parts.login):
            start = url.start() + len(parts.scheme)
            yield start, start + len(parts.login)
        if (path := SECRET_IN_PATH.search(text, *url.span())) and "<" not in path[0]:
            yield path.end(1), path.end()
    yield from _spans(_BARE_LOGIN, text, lambda *_: True)
    yield from _spans(_PARAMETER, text, lambda name, value: is_secret_parameter(name) or is_credential(name, value))
    yield from _spans(_PARAMETER, text, lambda name, value: name.endswith(("code", "otp")) and looks_generated(value))
    yield from _spans(_BEARER, text, lambda _, value: looks_generated(value))
    yield from _spans(_HEADER, text, lambda name, value: is_credential(name, value) and looks_generated(value))


def with_marks(text: str, spans: Iterator[Span], mark: str) -> str:
    """The text with one mark for each run of spans that overlap."""
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], mark]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def _spans(pattern: re.Pattern[str], text: str, is_secret: Callable[..., bool]) -> Iterator[Span]:
    for found in pattern.finditer(text):
        if not _PLACEHOLDER.fullmatch(found["value"]) and is_secret(found.groupdict().get("name"), found["value"]):
            yield found.span("value")
