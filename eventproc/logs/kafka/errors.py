"""What the codes in a broker's replies mean to us."""

from aiokafka.errors import for_code

from eventproc.model.errors import ConfigurationError, LogError

_NOT_AUTHORIZED = {29, 30, 31}
# The codes that the protocol guide calls retriable and that our requests can meet. aiokafka lacks several.
_RETRIABLE = {3, 5, 6, 7, 9, 13, 14, 15, 16, 19, 20, 41, 56, 74, 75, 78, 88, 89, 100, 103}


class TransientError(LogError):
    """A failure that may pass, such as a lost connection or a change of leader."""


def check(code: int, action: str, detail: str | None = None) -> None:
    """Raise the error for a code in a broker's reply. `action` completes "Kafka refused to"."""
    if code:
        message = f"Kafka refused to {action}: {detail or for_code(code).message} (error code {code})"
        if code in _NOT_AUTHORIZED:
            raise ConfigurationError(f"{message}; grant this client access")
        raise TransientError(message) if code in _RETRIABLE else LogError(message)
