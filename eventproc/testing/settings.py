"""A harness's settings, from a handler class or from the builder or processor that is deployed."""

# ruff: noqa: SLF001

from collections.abc import Mapping
from contextlib import suppress

from eventproc.core.processor.builder import EventProcessorBuilder
from eventproc.core.processor.environment import BROKER_OPTIONS, CONNECTION
from eventproc.core.processor.event_processor import EventProcessor
from eventproc.core.processor.settings import ProcessorSettings, processor_settings
from eventproc.model.endpoints import parse_endpoint
from eventproc.model.errors import ConfigurationError


def harness_settings(
    subject: object, topic: object, group: object, options: Mapping[str, object]
) -> ProcessorSettings:
    own_topic, own_group, factory, own = None, None, subject, dict[str, object]()
    if isinstance(subject, EventProcessor):
        _, own_topic, own_group, factory, given = subject._given
        own_topic, own = own_topic or subject._settings.connection.topic, dict(given)
    elif isinstance(subject, EventProcessorBuilder):
        own = dict(subject._arguments)
        if subject._environment:
            own = subject._environment.arguments(own, connect=False)
        own_topic, own_group, factory = own.pop("topic", None), own.pop("group"), own.pop("factory")
        with suppress(ConfigurationError):  # a test needs no log
            endpoint = parse_endpoint(own.pop(CONNECTION), has_credential="credential" in own)
            own_topic = own_topic or endpoint.topic
    kept = {name: value for name, value in own.items() if name not in (*BROKER_OPTIONS, "stop_at")}
    topic = (own_topic or "events") if topic is None else topic
    group = (own_group or "test") if group is None else group
    return processor_settings("memory://harness", topic, group, factory, {**kept, **options})
