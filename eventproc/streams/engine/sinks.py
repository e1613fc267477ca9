"""The step that serializes a record, and adds it to the next commit's output."""

from typing import Any

from eventproc.model.events import make_event
from eventproc.model.json_codec import may_hold_non_finite
from eventproc.model.serde_forms import fast_path, for_keys, serialize_error
from eventproc.streams.engine.stamps import HEADER, STAMP, Extras, encode_extras
from eventproc.streams.engine.step import StepContext
from eventproc.streams.engine.stream_time import StreamTime
from eventproc.streams.planning.graph import Repartition, Sink
from eventproc.streams.records import Forward


def sink(
    node: Sink | Repartition, topic: str, context: StepContext, time: StreamTime | None, sender: int
) -> Forward:
    """With a `time`, each record is stamped with its order time and `sender`."""
    add, pack_stamp = context.outbox.setdefault(topic, []).append, STAMP.pack
    keys, values = for_keys(node.key_serde, context.keys), node.value_serde
    write_key, _, key_fallback, key_loses_nan, raw_keys = fast_path(keys)
    write_value, _, value_fallback, loses_nan, raw_values = fast_path(values)

    def write(key: Any, value: Any, timestamp: int) -> None:
        # This is `serde_forms.encoder`, inlined to save a call for the key and one for the value.
        key_bytes, body = key, value
        if not (raw_keys and type(key) is bytes) and key is not None:
            try:
                try:
                    key_bytes = write_key(key)
                except key_fallback:
                    key_bytes = keys.serialize(key)
                if key_loses_nan and key_bytes.rpartition(b"null")[1] and may_hold_non_finite(key):
                    key_bytes = keys.serialize(key)
            except Exception as error:
                raise serialize_error(keys, key, f"a key for topic {topic!r}", error) from error
        if not (raw_values and type(value) is bytes) and value is not None:
            try:
                try:
                    body = write_value(value)
                except value_fallback:
                    body = values.serialize(value)
                if loses_nan and body.rpartition(b"null")[1] and may_hold_non_finite(value):
                    body = values.serialize(value)
            except Exception as error:
                raise serialize_error(values, value, f"a value for topic {topic!r}", error) from error
        context.outbox_bytes += len(key_bytes or b"") + len(body or b"")
        # It keeps its cause's place, by which it is recognized if it has to be made again.
        if cause := context.event:
            offset, headers, origin = cause.offset, cause._headers, cause._origin  # noqa: SLF001 (saves calls)
        else:
            offset, headers, origin = None, (), None
        if time is not None:
            time.advance(timestamp)
            stamp = pack_stamp(time.order, sender)
            if timestamp > context.horizon:
                stamp += encode_extras(Extras(timestamp))
            headers = (*headers, (HEADER, stamp)) if headers else ((HEADER, stamp),)
        if timestamp > context.horizon:
            # A broker may refuse it. Stream time is used because the present would mislead a reader's.
            timestamp = context.limit if context.limit >= 0 else context.now_ms()
        add(event := make_event(body, key_bytes, offset, timestamp, headers, origin))
        if context.on_output:
            context.on_output(event)

    return write
