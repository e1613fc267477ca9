"""The errors that only stream topologies raise."""

from eventproc.model.errors import ConfigurationError, EventProcError

START_AGAIN = "To start again from nothing, use a new application id, or call StreamsApp.delete(manager)"


class StateUnavailableError(EventProcError):
    """The store partition that was asked for is on another worker, or is still being restored.

    Attributes:
        partition_id: The key's partition, or None if that is not known.
        worker: The host and process id of the other worker that has it. None if you have to try again, as
            while it is restored here, or has no owner.
        address: That worker's `advertised_address`, or None.
    """

    def __init__(
        self,
        *args: object,
        setting: str | None = None,
        partition_id: str | None = None,
        worker: str | None = None,
        address: str | None = None,
    ) -> None:
        super().__init__(*args, setting=setting)
        self.partition_id = partition_id
        self.worker = worker
        self.address = address


class PartitionCountError(ConfigurationError):
    """The topics' partition counts do not match what the topology or its stored state needs."""


class PlacementError(ConfigurationError):
    """A topic's keys are not in the partitions where the app has their state."""


class LocalStateError(EventProcError):
    """The worker's local copy of the state failed. No record caused it, and the changelog is intact."""
