"""What the codes in a broker's replies mean to us."""

from aiokafka.errors import for_code

from eventproc.logs.checked_writer import fenced
from eventproc.model.errors import ConfigurationError, FencedError, LogError

#: After this long, the broker aborts a transaction and fences its producer.
TIMEOUT_MS = 60_000

_NOT_AUTHORIZED = {29, 30, 31, 53}
_FENCED = {47, 90}
_SETTLING = {51, 88}
# The codes that the protocol guide calls retriable and that our requests can meet. aiokafka lacks several.
_RETRIABLE = {3, 5, 6, 7, 9, 13, 14, 15, 16, 19, 20, 41, 56, 74, 75, 78, 89, 100, 103}


class TransientError(LogError):
    """A failure that may pass, such as a lost connection or a change of leader."""


class SettlingError(TransientError):
    """A transaction has to end first."""


class RefusedError(LogError):
    """The broker works, and turned this send down."""


def check(code: int, action: str, detail: str | None = None) -> None:
    """Raise the error for a code in a broker's reply. `action` completes "Kafka refused to"."""
    if code:
        message = f"Kafka refused to {action}: {detail or for_code(code).message} (error code {code})"
        if code in _NOT_AUTHORIZED:
            raise ConfigurationError(f"{message}; grant this client access")
        if code in _SETTLING:
            raise SettlingError(message)
        raise TransientError(message) if code in _RETRIABLE else LogError(message)


def check_fence(code: int, transactional_id: str) -> None:
    if code in _FENCED:
        raise lost_transaction(transactional_id)


def lost_transaction(transactional_id: str) -> FencedError:
    return fenced(transactional_id, f", or Kafka aborted a transaction that took {TIMEOUT_MS // 1000} s")
