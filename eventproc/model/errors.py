"""Every error that eventproc raises or reports."""

from concurrent.futures import Future


class EventProcError(Exception):
    """The base class of all eventproc errors.

    If the message tells you to use a setting or a call, `setting` holds its name. Otherwise it is None.
    """

    def __init__(self, *args: object, setting: str | None = None) -> None:
        super().__init__(*args)
        self.setting = setting


class ConfigurationError(EventProcError):
    """A setting, an argument or a call is wrong. Retrying will not help."""


class TopicNotFoundError(ConfigurationError):
    """The topic does not exist. Check its name, or create it with `EventHubClient.create_topic`."""


class TopicExistsError(EventProcError):
    """`EventHubClient.create_topic` was called for a topic that already exists."""


class LogError(EventProcError):
    """The broker or the embedded log could not be read or written."""


class PositionError(LogError):
    """A checkpoint or start offset is not in the log, so reading on could skip events.

    The events were deleted, the log was truncated, or the topic was recreated. A processor's `on_data_loss`
    option chooses what happens then.
    """

    #: The kind of loss, as `on_data_loss` names it: "deleted", "truncated" or "recreated".
    _loss = ""
    #: After a truncation, the first offset whose event has changed, if the broker can tell.
    _cut_at: int | None = None


class RefusedError(LogError):
    """The log is healthy, but rejects an event, as too large for example. Sending it again will not help."""

    def __init__(self, *args: object, topic: str | None = None, event: object = None) -> None:
        super().__init__(*args)
        self.topic = topic
        #: The EventData that was rejected, where the log can tell.
        self.event = event


class FencedError(LogError):
    """A newer producer has started with the same transactional id, so this one can no longer commit."""


class StoreError(EventProcError):
    """A call to the checkpoint store (the `PartitionManager`) failed."""


class DamagedRecordError(StoreError):
    """A record in the checkpoint store is unreadable, or was written by a newer release."""


class CheckpointError(StoreError):
    """The final checkpoint could not be written at shutdown, so some events may be delivered again."""


class OwnershipLostError(EventProcError):
    """This worker no longer owns the partition, so it may not handle or checkpoint its events."""


class StallError(EventProcError):
    """A hook or the event loop has made no progress for too long, or has missed a deadline."""


class SerdeError(EventProcError, ValueError):
    """A serde could not serialize or deserialize a key or a value."""

    #: Where the received event that could not be read is, as the message says it.
    _place = ""


class RegistryError(EventProcError):
    """The schema registry could not be reached, or refused a request. No failure policy blames the event."""


class UnknownSchemaError(RegistryError):
    """The registry answered that it has no such id, subject or version."""


class SchemaPendingError(RegistryError):
    """A serde that may not block needs a schema that is being fetched. Wait for `fetch`, and try again."""

    def __init__(self, *args: object, fetch: Future[object]) -> None:
        super().__init__(*args)
        self.fetch = fetch


def summary(error: BaseException) -> str:
    """Describe an error for storing: at most 1,000 characters, and always valid UTF-8."""
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be shown)"
    return f"{type(error).__name__}: {message}"[:1000].encode(errors="replace").decode()
