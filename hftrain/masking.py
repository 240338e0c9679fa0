"""Keep the credentials that a config holds out of messages, whichever library quotes them."""

_shown_as: dict[str, str] = {}


def mask(secret: str, shown: str) -> None:
    """From now on, `masked` shows this in the secret's place."""
    _shown_as[secret] = shown


def masked(message: str) -> str:
    for secret in sorted(_shown_as, key=len, reverse=True):  # One secret may be part of another.
        message = message.replace(secret, _shown_as[secret])
    return message
