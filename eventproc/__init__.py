"""Process partitioned event streams, with leases, load balancing and checkpoints."""

from eventproc.coordination.store import PartitionManager
from eventproc.core.client.client import EventHubClient
from eventproc.core.processor.builder import EventProcessorBuilder
from eventproc.core.processor.event_processor import EventProcessor
from eventproc.core.processor.partition_processor import PartitionProcessor
from eventproc.core.worker.failure_policy import FailurePolicy
from eventproc.core.worker.partition_context import PartitionContext
from eventproc.core.worker.service import run_all
from eventproc.model.errors import (
    CheckpointError,
    ConfigurationError,
    DamagedRecordError,
    EventProcError,
    FencedError,
    LogError,
    OwnershipLostError,
    PositionError,
    RegistryError,
    SerdeError,
    StallError,
    StoreError,
    TopicExistsError,
    TopicNotFoundError,
)
from eventproc.model.events import EventData
from eventproc.model.positions import CloseReason, EventPosition
from eventproc.model.receipts import FailedSend, SendError, SendReceipt
from eventproc.model.registry.client import SchemaRegistry
from eventproc.model.retry import RetryOptions
from eventproc.model.security import TransportType
from eventproc.model.serde import Serde
from eventproc.model.serdes import Serdes

__all__ = [
    "CheckpointError",
    "CloseReason",
    "ConfigurationError",
    "DamagedRecordError",
    "EventData",
    "EventHubClient",
    "EventPosition",
    "EventProcError",
    "EventProcessor",
    "EventProcessorBuilder",
    "FailedSend",
    "FailurePolicy",
    "FencedError",
    "LogError",
    "OwnershipLostError",
    "PartitionContext",
    "PartitionManager",
    "PartitionProcessor",
    "PositionError",
    "RegistryError",
    "RetryOptions",
    "SchemaRegistry",
    "SendError",
    "SendReceipt",
    "Serde",
    "SerdeError",
    "Serdes",
    "StallError",
    "StoreError",
    "TopicExistsError",
    "TopicNotFoundError",
    "TransportType",
    "run_all",
]
