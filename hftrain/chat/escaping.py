"""Keep special-token strings in users' text from becoming special tokens."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from hftrain.chat.tokens import BREAK, any_of


@dataclass(frozen=True)
class Escaping:
    enabled: bool = True
    exempt: tuple[str, ...] = ()
    """Tokens that users write on purpose."""


class Escaper:
    def __init__(self, tokenizer: Any, escaping: Escaping, counts: Counter[str], template_text: str = "") -> None:
        added = tokenizer.added_tokens_decoder.values()
        tokens = {token.content for token in added if token.special or token.content in template_text}
        tokens -= {*escaping.exempt, "<think>", "</think>"}
        escaped = (token for token in tokens if len(token.strip()) > 1 and escaping.enabled)
        self.pattern, self._counts = any_of(escaped), counts

    def __call__(self, value: Any) -> Any:
        escaped = self._escape(value)
        if escaped != value:
            self._counts["special_tokens_as_text"] += 1
        return escaped

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.pattern.sub(lambda match: match[0][0] + BREAK + match[0][1:], value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list) else value
