"""Which parts of a URL are credentials, and which say what data it names."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from urllib.parse import unquote

REDACTED = "<redacted>"

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_HOST = re.compile(r"(\[[^\]]+\]|[^\s/?#@:]*)(:\d+)?(?=[/?#]|\Z)")
_SECRET_PARAMETER = re.compile(
    r".*(token|signature|credentials?|secret|password|passwd|jwt|auth|authorization|hmac|ticket|sig)"
    r"|.*(api|access|auth|private|secret|subscription)[-_]?key([-_]?id)?|.*session([-_]?id)?|pwd|pass|bearer|sas",
    re.IGNORECASE,
)
# What a renewed link changes: the secret ones, and the rest of an S3, Google Cloud, CloudFront or Azure signature.
_ACCESS_PARAMETER = re.compile(
    rf"{_SECRET_PARAMETER.pattern}|(x-)?(amz|goog|oss|oauth)[-_].*|.*(expires|expiry)|googleaccessid"
    r"|exp|nonce|policy|key-pair-id|s[eiprstv]|s[ipr][pt]|spr|ses|sk[eostv]|sk[ot]id",
    re.IGNORECASE,
)
# A key at one server, and a file's name at another.
_AMBIGUOUS_PARAMETER = re.compile(r".*key|code|pin|otp", re.IGNORECASE)
_PLAIN_PARAMETER = re.compile(
    r"alt|branch|commit|config|confirm|data|dataset|date|dl|download|export|file|file_?name|format|gid|id|lang|language"
    r"|limit|model|name|offset|output|page|part|path|raw|ref|rev|revision|shard|sheet|single|split|subset|table|tag"
    r"|type|usp|version|version_?id|view|api-version",
    re.IGNORECASE,
)
_TOO_SHORT_FOR_A_SECRET = 4
# One or two short words, a date, or a range of cells.
_PLAIN_VALUE = re.compile(
    r"[A-Za-z][a-z]{0,10}([-_:,.+ ]([A-Za-z][a-z]{0,10}|[A-Z]{2}))?|\d{4}-\d\d(-\d\d)?|[A-Z]{1,2}\d*:[A-Z]{1,2}\d*"
)
_HINT_OF_A_SECRET = re.compile(r"secret|pass|pw|token|key(?!word)|auth(?!or)|access|cred|login|^[kpt]=", re.IGNORECASE)
_PATH_PARAMETER = re.compile(r"(?<=;)[^;/=]+=[^;/]*")
_VARIABLE = re.compile(r"(\$?[\w-]+:)?\$(\w+|\{\w+\})")
SECRET_IN_PATH = re.compile(
    r"((?:hooks\.slack\.com/\w+/|discord(?:app)?\.com/api/webhooks/|api\.telegram\.org/bot|;jsessionid=))[^?#]+",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Url:
    """The parts as they were typed. urllib's own parser takes a `/`, `?` or `#` in a password for its end."""

    scheme: str
    login: str
    place: str
    """The host and the path."""
    parameters: list[str]
    fragment: str
    is_ambiguous: bool = False
    """Whether the host could begin at more than one `@`."""

    def __str__(self) -> str:
        login, query = self.login and f"{self.login}@", "&".join(self.parameters)
        return f"{self.scheme}{login}{self.place}{query and '?' + query}{self.fragment and '#' + self.fragment}"


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def split_url(url: str) -> Url:
    scheme, _, rest = url.partition("://")
    authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
    start, is_ambiguous = authority.rfind("@") + 1, False
    host = _HOST.match(rest, start)
    # In `me:a/b@host`, `me:a` is no host. In `me:a@b/c@host`, `b` could be one.
    if ":" in authority and (not host or (start and not re.search(r"[.:]|^localhost$", host[0]))):
        later = [at.end() for at in re.finditer("@", rest) if at.start() >= start and _HOST.match(rest, at.end())]
        if later:
            start, is_ambiguous = later[-1], bool(host) or len(later) > 1
    address, _, fragment = rest[start:].partition("#")
    place, _, query = address.partition("?")
    return Url(f"{scheme}://", rest[:start][:-1], place, query.split("&") if query else [], fragment, is_ambiguous)


def redact_url(url: str, in_shell: bool = False) -> str:
    """The URL with a mark in the place of each part that may be a credential. In a shell line, `$NAME` is none.

    A fragment is never sent, so one that may be a credential is left out, and the URL still works.
    """

    def is_variable(text: str) -> bool:
        return in_shell and bool(_VARIABLE.fullmatch(text))

    def hide(pair: str) -> str:
        return pair if _is_plain(pair) or is_variable(_split(pair)[1]) else _with_value(pair, REDACTED)

    parts = split_url(url)
    is_plain_fragment = all(_is_plain(part if "=" in part else f"at={part}") for part in parts.fragment.split("&"))
    hidden = replace(
        parts,
        login=REDACTED if is_secret_login(parts) and not is_variable(parts.login) else parts.login,
        place=_place(parts, hide),
        parameters=[hide(pair) for pair in parts.parameters],
        # In a shell line, what follows `#` may be more of the command.
        fragment=parts.fragment if not parts.fragment or is_plain_fragment else REDACTED * in_shell,
    )
    return url if hidden == parts else str(hidden)


def unsigned_url(url: str, conceal: Callable[[str], str] = str) -> str:
    """The URL without its login and signature, so that it stays the same when they are renewed.

    A parameter that may be either a credential or part of the name stays, and goes through `conceal`.
    """
    parts = split_url(url)
    kept = [pair for pair in parts.parameters if not _ACCESS_PARAMETER.fullmatch(_split(pair)[0])]
    unsigned = replace(
        parts,
        login="" if is_secret_login(parts) else parts.login,
        place=_place(parts, lambda pair: pair if _is_plain(pair) else conceal(pair)),
        parameters=[pair if _is_plain(pair) else conceal(pair) for pair in kept],
        fragment="",
    )
    return url if unsigned == parts else str(unsigned)


def comparable_url(url: str) -> str:
    """`unsigned_url`, fit to be stored. Its digests show a change, and are too short to confirm a guessed secret."""

    def digest(pair: str) -> str:
        if "<redacted" in pair:
            return pair
        short = hashlib.sha256(pair.encode(errors="replace")).hexdigest()[:4]
        return _with_value(pair, f"<redacted-{short}>")

    return unsigned_url(url, digest)


def credentials_in(url: str) -> dict[str, str]:
    """Each piece that `redact_url` hides, such as `token=abc`, and what is shown in its place."""
    parts = split_url(url)
    parameters = [*_PATH_PARAMETER.findall(parts.place), *parts.parameters]
    found = {pair: _with_value(pair, REDACTED) for pair in parameters if not _is_plain(pair)}
    if is_secret_login(parts):
        found[f"//{parts.login}@"] = f"//{REDACTED}@"
    return found | {url: redact_url(url)}


def bare_place(url: str) -> str:
    """The host and the path, without parameters such as the one in `a.csv;token=...`."""
    return re.sub(r";[^;/=]+=[^;/]*", "", split_url(url).place)


def is_secret_parameter(name: str) -> bool:
    return bool(_SECRET_PARAMETER.fullmatch(name))


def is_secret_login(parts: Url) -> bool:
    """On the web a lone user name is often a token. In `ssh://git@host` it is not."""
    return bool(parts.login) and (":" in parts.login or "http" in parts.scheme.lower())


def _place(parts: Url, change: Callable[[str], str]) -> str:
    """The host and the path, with each `;name=value` changed, and without a webhook's secret."""
    return _PATH_PARAMETER.sub(lambda found: change(found[0]), SECRET_IN_PATH.sub(rf"\1{REDACTED}", parts.place))


def _is_plain(pair: str) -> bool:
    """Whether a parameter, `name=value`, is surely no secret."""
    name, value = _split(pair)
    if not value:
        return True
    if is_secret_parameter(name) or _AMBIGUOUS_PARAMETER.fullmatch(name):
        return False
    if _PLAIN_PARAMETER.fullmatch(name or pair):
        return not re.search(r"[?=@#]", unquote(value))  # It may hold another URL.
    is_word = value != pair and _PLAIN_VALUE.fullmatch(unquote(value)) and not _HINT_OF_A_SECRET.search(pair)
    return bool(is_word) or len(value) <= _TOO_SHORT_FOR_A_SECRET


def _split(pair: str) -> tuple[str, str]:
    """A parameter's name and value. `a` alone is both, and long Base64, which ends in `=`, is a value with no name."""
    name, equals, value = pair.partition("=")
    if not name or (len(name) >= 16 and not value.strip("=")):
        return "", pair
    return unquote(name), value if equals else pair


def _with_value(pair: str, value: str) -> str:
    return pair.removesuffix(_split(pair)[1]) + value
