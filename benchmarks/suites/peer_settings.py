"""The peers' settings. Where there are several, all of them run, and each comparison takes the best."""

from typing import Any

Tunings = dict[str, dict[str, Any]]

# Short lists of records die young, which spares the garbage collector. No limit, 2,000, and larger or
# smaller fetches did no better.
AIOKAFKA_READ: Tunings = {f"max_poll_records={n}": {"settings": {"max_poll_records": n}} for n in (250, 500)}

# By default librdkafka stops fetching for a second whenever its queue is full.
_PROMPT = {"fetch.queue.backoff.ms": 10}
# Messages that wait less are still in the CPU's cache when Python gets to them.
_SHORT_QUEUE = {
    "fetch.queue.backoff.ms": 1,
    "queued.min.messages": 10_000,
    "max.partition.fetch.bytes": 128 << 10,
}

# consume(100), consume(5000), a long queue and a higher fetch.min.bytes did no better than the short queue.
CONFLUENT_READ: Tunings = {
    "consume(500)": {"at_once": 500, "settings": _PROMPT},
    "consume(500), short queue": {"at_once": 500, "settings": _SHORT_QUEUE},
}

CONFLUENT_DELAY: Tunings = {
    f"fetch.wait.max.ms={n}": {"settings": _PROMPT | {"socket.nagle.disable": True, "fetch.wait.max.ms": n}}
    for n in (10, 500)
}

# librdkafka's guide names linger.ms as the main setting for throughput. Reports of success cost CPU.
# murmur2 places keys as Java and eventproc do.
_LINGERING = {"linger.ms": 20, "delivery.report.only.error": True, "partitioner": "murmur2_random"}
CONFLUENT_SEND: Tunings = {
    "produce()": {"batched": False, "settings": _LINGERING},
    "produce_batch()": {"batched": True, "settings": _LINGERING},
}

# A short linger lets the callers that one reply wakes share the next request. 5 and 10 ms did worse.
AIOKAFKA_CALLERS: Tunings = {f"linger_ms={n}": {"settings": {"linger_ms": n}} for n in (0, 1, 2)}
AIOKAFKA_LONE: Tunings = {"linger_ms=0": {"settings": {"linger_ms": 0}}}


def _confluent_waiting(*lingers: float, idempotent: bool = True) -> Tunings:
    fixed = {"socket.nagle.disable": True, "enable.idempotence": idempotent}
    return {f"linger.ms={n}": {"settings": fixed | {"linger.ms": n}} for n in lingers}


# librdkafka's requests hold one partition each, and idempotence allows five in flight. So it is faster
# without, which is its default. Lingers of 0.5, 2 and 5 ms did no better.
CONFLUENT_THREADS = _confluent_waiting(0, 1)
CONFLUENT_THREADS_NOT_IDEMPOTENT = _confluent_waiting(0, idempotent=False)
CONFLUENT_LONE = _confluent_waiting(0)

# Its CPU goes to its own loop, so the queue's settings change only its memory and its pauses.
QUIX = _SHORT_QUEUE

# Its guide says that a longer interval means less IO: state goes to RocksDB and the changelog only at a
# commit. This is six times its default, and half of the time that librdkafka allows a transaction.
QUIX_STATEFUL = {
    "commit_interval": 30,
    "consumer_extra_config": _SHORT_QUEUE,
    "producer_extra_config": {"linger.ms": 100},
}
# With state it needs the reports of success, which tell it how far its changelogs have come.
QUIX_STATELESS = QUIX_STATEFUL | {
    "producer_extra_config": {"linger.ms": 100, "delivery.report.only.error": True}
}

# With a distant broker it needs large batches: a linger of 20 ms halved its rate.
QUIX_COPY: Tunings = {
    name: {
        "settings": QUIX_STATELESS
        | {
            "consumer_extra_config": queue,
            "producer_extra_config": QUIX_STATELESS["producer_extra_config"] | {"linger.ms": linger},
        }
    }
    for name, queue, linger in [
        ("linger.ms=100", _PROMPT, 100),
        ("linger.ms=500, short queue", _SHORT_QUEUE, 500),
    ]
}

KAFKA_STREAMS = {
    "statestore.cache.max.bytes": 0,  # with a cache, it would emit only some of the updates
    "windowstore.changelog.additional.retention.ms": 1 << 50,  # the events' times are years ago
    "producer.batch.size": 256 << 10,
    "producer.linger.ms": 100,
}

FASTSTREAM_BATCHES = {"batch": True, "max_records": 500}

# Its documentation gives this buffer size for throughput. Most of its CPU goes to tasks made for each event.
FAUST = {"stream_buffer_maxsize": 131_072, "broker_max_poll_records": 500}
