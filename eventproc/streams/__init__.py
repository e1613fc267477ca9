"""Stateful stream processing: topologies, a DSL in Kafka Streams' vocabulary, and exactly-once."""

from eventproc.model.errors import SerdeError
from eventproc.model.plain_data import Windowed
from eventproc.model.serde import Serde
from eventproc.model.serdes import Serdes
from eventproc.streams.app import StreamsApp
from eventproc.streams.dsl.builder import StreamsBuilder
from eventproc.streams.dsl.grouped import KGroupedStream, KWindowedStream
from eventproc.streams.dsl.stream import KStream
from eventproc.streams.dsl.table import GlobalKTable, KGroupedTable, KTable
from eventproc.streams.errors import StateUnavailableError
from eventproc.streams.processor import KeyValueStore, Processor, ProcessorContext
from eventproc.streams.topology import Topology
from eventproc.streams.windows import JoinWindow, Windows

__all__ = [
    "GlobalKTable",
    "JoinWindow",
    "KGroupedStream",
    "KGroupedTable",
    "KStream",
    "KTable",
    "KWindowedStream",
    "KeyValueStore",
    "Processor",
    "ProcessorContext",
    "Serde",
    "SerdeError",
    "Serdes",
    "StateUnavailableError",
    "StreamsApp",
    "StreamsBuilder",
    "Topology",
    "Windowed",
    "Windows",
]
