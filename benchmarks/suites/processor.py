"""The suites for the throughput and latency of processors and clients."""

import sys
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from benchmarks import framed_orders, topics, workload
from benchmarks.contenders.common import Outbox
from benchmarks.plan import Comparison, Contender, Suite
from benchmarks.suites import peer_settings
from benchmarks.testbed import Testbed
from benchmarks.topics import Content

EVENTS = 2_000_000
#: 1 GB of bodies.
BACKLOG = 10_000_000
READ = "with_eventproc:read"


def read(testbed: Testbed) -> Suite:
    """Async, batch and plain handlers, beside bare aiokafka and confluent-kafka loops"""
    content = testbed.content(EVENTS)
    given = {"source": testbed.on_kafka(content)}
    each, batches, plain = "eventproc process_event", "eventproc process_events", "eventproc plain def"
    aiokafka, confluent, dated = "aiokafka getmany()", "confluent-kafka", "eventproc, reading timestamps"
    contenders = [
        Contender(each, READ, given),
        *Contender(aiokafka, "with_aiokafka:read", given).tuned(peer_settings.AIOKAFKA_READ),
        Contender(batches, READ, given | {"handler": "batches"}),
        *Contender(confluent, "with_confluent:read", given, virtualenv="confluent").tuned(
            peer_settings.CONFLUENT_READ
        ),
        Contender(plain, READ, given | {"handler": "plain"}),
        Contender(dated, READ, given | {"handler": "dated"}),
    ]
    comparisons = [
        Comparison("process_event / aiokafka", each, aiokafka),
        Comparison("process_event / confluent-kafka", each, confluent),
        Comparison("process_events / aiokafka", batches, aiokafka),
        Comparison("process_events / confluent-kafka", batches, confluent),
        Comparison("plain def / async def", plain, each),
        Comparison("process_event that reads timestamps / aiokafka", dated, aiokafka),
    ]
    return _with_variants(Suite(contenders, comparisons, str(content), rounds=5), confluent)


def single(testbed: Testbed) -> Suite:
    """A topic with one event in each batch, beside confluent-kafka"""
    return _shape(testbed, "one event in each batch", testbed.content(400_000, batch_bytes=0))


def zstd(testbed: Testbed) -> Suite:
    """Events of 1 KB in zstd batches, beside confluent-kafka"""
    content = testbed.content(600_000, body_bytes=1_000, itemized=True, compression="zstd")
    return _shape(testbed, "1 KB, zstd", content)


def zstd_padded(testbed: Testbed) -> Suite:
    """The same with bodies that are mostly padding, so that decompressing them costs little"""
    content = testbed.content(600_000, body_bytes=1_000, compression="zstd")
    return _shape(testbed, "1 KB, padded, zstd", content)


def headers(testbed: Testbed) -> Suite:
    """Events with five headers that the handler decodes, beside confluent-kafka"""
    return _shape(testbed, "five headers", testbed.content(400_000, headers=True), "headers")


def transactions(testbed: Testbed) -> Suite:
    """A topic written in small transactions, some of them aborted, beside confluent-kafka"""
    content = testbed.content(400_000, batch_bytes=700, transactions=True)
    return _shape(testbed, "small transactions", content)


def _shape(testbed: Testbed, title: str, content: Content, handler: str = "each") -> Suite:
    given = {"source": testbed.on_kafka(content), "handler": handler}
    ours = Contender("eventproc process_event", READ, given)
    peer = Contender("confluent-kafka", "with_confluent:read", given, virtualenv="confluent")
    comparison = Comparison(f"process_event / confluent-kafka, {title}", ours.name, peer.name)
    suite = Suite([ours, *peer.tuned(peer_settings.CONFLUENT_READ)], [comparison], str(content), rounds=5)
    return _with_variants(suite, peer.name)


def _with_variants(suite: Suite, peer: str) -> Suite:
    """Repeat the comparisons with `peer`: for eventproc's Python codec, and for the peer on one core.

    librdkafka's threads can take far less CPU time when their messages do not cross between cores.
    """
    pinned = f"{peer} on one core"
    if sys.platform == "linux":
        tunings = [each for each in suite.contenders if each.name == peer]
        suite.contenders.extend(replace(each, name=pinned, one_core=True) for each in tunings)
    by_name = {each.name: each for each in suite.contenders}
    for comparison in [each for each in suite.comparisons if each.against == peer]:
        suite.contenders.append(ours := by_name[comparison.ours].with_python_codec())
        suite.comparisons.extend(
            [
                replace(comparison, label=f"{comparison.label}, Python codec", ours=ours.name),
                replace(comparison, label=f"{comparison.label}, peer on one core", against=pinned),
            ]
        )
    return suite


def metrics(testbed: Testbed) -> Suite:
    """Async, batch and plain handlers with histograms, beside the same without"""
    content = testbed.content(EVENTS)
    contenders, comparisons = [], []
    for name, handler in ("process_event", "each"), ("process_events", "batches"), ("plain def", "plain"):
        given = {"source": testbed.on_kafka(content), "handler": handler}
        off, on = f"eventproc {name}", f"eventproc {name}, metrics on"
        contenders += Contender(off, READ, given), Contender(on, READ, given | {"metrics": True})
        comparisons.append(Comparison(f"{name}, metrics on / off", on, off))
    return Suite(contenders, comparisons, str(content))


def stores(testbed: Testbed) -> Suite:
    """Leases and checkpoints on Blob and on S3, beside the in-memory manager"""
    content = testbed.content(BACKLOG)  # long enough for heartbeats and periodic checkpoints to count
    given = {"source": testbed.on_kafka(content)}
    blob, memory, s3 = "eventproc on Blob", "eventproc in memory", "eventproc on S3"
    contenders = [
        Contender(blob, READ, given, around=testbed.container),
        Contender(memory, READ, given | {"store": {"kind": "memory"}}),
        Contender(s3, READ, given, around=testbed.bucket),
    ]
    comparisons = [
        Comparison("Blob / in-memory manager", blob, memory),
        Comparison("S3 / in-memory manager", s3, memory),
    ]
    return Suite(contenders, comparisons, f"{content}. Blob is Azurite, and S3 is MinIO")


def json(testbed: Testbed) -> Suite:
    """Decoding JSON, beside Quix Streams, FastStream and faust-streaming"""
    content = testbed.content(EVENTS)

    def reader(name: str, library: str, share: float, **more: Any) -> Contender:
        """A slower contender gets a shorter topic, and reads all of it, so it pays for no unused prefetch."""
        own = testbed.content(round(EVENTS * share))
        given = {"source": testbed.on_kafka(own), "wanted": own.events} | more
        virtualenv = None if library == "eventproc" else library
        return Contender(name, f"with_{library}:decode", given, virtualenv=virtualenv)

    each, batches = "eventproc process_event", "eventproc process_events"
    quix, faststream, batched, faust = "Quix Streams", "FastStream", "FastStream batches", "faust-streaming"
    contenders = [
        reader(each, "eventproc", 1, batched=False),
        reader(quix, "quix", 0.15, settings=peer_settings.QUIX),
        reader(faststream, "faststream", 0.03, settings={}),
        reader(faust, "faust", 0.015, settings=peer_settings.FAUST),
        reader(batches, "eventproc", 1, batched=True),
        reader(batched, "faststream", 0.15, settings=peer_settings.FASTSTREAM_BATCHES),
    ]
    comparisons = [
        Comparison("JSON / Quix Streams", each, quix),
        Comparison("JSON / FastStream", each, faststream),
        Comparison("JSON / faust-streaming", each, faust),
        Comparison("JSON in batches / FastStream in batches", batches, batched),
    ]
    return Suite(contenders, comparisons, str(content))


def registry(testbed: Testbed) -> Suite:
    """Decoding Avro and Protobuf, beside confluent-kafka with its deserializers"""
    contenders, comparisons = [], []
    for name in "Avro", "Protobuf":
        content = testbed.content(EVENTS // 4, body_bytes=framed_orders.MAX_BYTES, format=name.lower())
        given = {"source": testbed.on_kafka(content), "registry": testbed.registry, "format": content.format}
        ours, peer = f"eventproc, {name}", f"confluent-kafka, {name}"
        contenders += [
            Contender(ours, "registry_readers:with_eventproc", given),
            *Contender(peer, "registry_readers:with_confluent", given).tuned(peer_settings.CONFLUENT_READ),
        ]
        comparisons.append(Comparison(f"{name} / confluent-kafka", ours, peer))
    return Suite(contenders, comparisons, str(content))


def send(testbed: Testbed) -> Suite:
    """Sending lists of keyed events, beside aiokafka and confluent-kafka"""
    events, list_size = testbed.scaled(1_000_000), 10_000

    def sender(name: str, module: str, count: int, outbox: dict[str, int], **how: Any) -> Contender:
        outbox = {"events": count, "distinct_keys": workload.KEYS, "list_size": list_size} | outbox
        expected = topics.digest(chain([(None, b"connect")], *Outbox(**outbox).lists()))
        topic = partial(testbed.empty_topic, expected)
        return Contender(name, f"{module}:send", {"outbox": outbox}, around=topic, **how)

    lists, short = "eventproc send", "eventproc send, lists of 500"
    aiokafka, confluent, fewer = "aiokafka send()", "confluent-kafka", max(2, events // 4)
    fresh, fresh_peer = f"{short}, no key twice", f"{confluent}, lists of 500, no key twice"
    enqueue = "eventproc enqueue, lists of 500, no key twice"
    unique = max(2, events // 2), {"list_size": 500, "distinct_keys": max(2, events // 2)}
    peer = sender(fresh_peer, "with_confluent", *unique, virtualenv="confluent")
    waiting_peer = f"{confluent}, waiting for each list of 500"
    contenders = [
        sender(lists, "with_eventproc", events, {}),
        *sender(confluent, "with_confluent", events, {}, virtualenv="confluent").tuned(
            peer_settings.CONFLUENT_SEND
        ),
        sender(aiokafka, "with_aiokafka", fewer, {}),
        sender(short, "with_eventproc", fewer, {"list_size": 500}),
        waiting := sender(fresh, "with_eventproc", *unique),
        replace(waiting, name=enqueue, arguments=waiting.arguments | {"linger": 0.02}),
        *peer.tuned(peer_settings.CONFLUENT_SEND),
        *replace(peer, name=waiting_peer, arguments=peer.arguments | {"waits": True}).tuned(
            peer_settings.CONFLUENT_SEND
        ),
    ]
    comparisons = [
        Comparison("send / aiokafka", lists, aiokafka),
        Comparison("send / confluent-kafka", lists, confluent),
        Comparison("send, lists of 500 / confluent-kafka", short, confluent),
        Comparison("send, lists of 500, no key twice / confluent-kafka", fresh, fresh_peer),
        Comparison("send, lists of 500, no key twice / confluent-kafka that waits", fresh, waiting_peer),
        Comparison("enqueue, lists of 500, no key twice / confluent-kafka", enqueue, fresh_peer),
    ]
    described = (
        f"Lists of {list_size:,} events of {workload.BODY_BYTES} bytes, with {workload.KEYS:,} keys, to "
        f"{workload.PARTITIONS} partitions: idempotent, with acks=all, uncompressed"
    )
    return _with_variants(Suite(contenders, comparisons, described), fresh_peer)


def concurrency(testbed: Testbed) -> Suite:
    """A handler that waits 10 ms, with key_concurrency(100) and without"""
    many, few = testbed.content(320_000), testbed.content(2_400)
    keyed, serial = "eventproc key_concurrency(100)", "eventproc one at a time"
    contenders = [
        Contender(
            keyed, READ, {"source": testbed.on_kafka(many), "handler": "waiting", "key_concurrency": 100}
        ),
        Contender(serial, READ, {"source": testbed.on_kafka(few), "handler": "waiting"}),
    ]
    comparison = Comparison("key_concurrency(100) / one at a time, by the clock", keyed, serial, "per_second")
    return Suite(contenders, [comparison], f"{many}. Keys come at random from {workload.KEYS:,}")


def latency(testbed: Testbed) -> Suite:
    """The delay from send to handler at 1,000 events a second, beside aiokafka and confluent-kafka"""
    traffic = {"events": testbed.scaled(5_000), "warm_up": 1_000, "rate": 1_000, "sender": sys.executable}
    topic = partial(testbed.empty_topic, traffic["events"] + traffic["warm_up"])
    ours, aiokafka, confluent = "eventproc process_event", "aiokafka", "confluent-kafka"
    contenders = [
        Contender(aiokafka, "with_aiokafka:delay", traffic | {"batched": True}, "getmany()", around=topic),
        Contender(ours, "with_eventproc:delay", traffic, around=topic),
        Contender(aiokafka, "with_aiokafka:delay", traffic | {"batched": False}, "async for", around=topic),
        *Contender(confluent, "with_confluent:delay", traffic, virtualenv="confluent", around=topic).tuned(
            peer_settings.CONFLUENT_DELAY
        ),
    ]
    comparisons = [
        Comparison(f"{name} latency minus {peer}'s", ours, peer, figure, "difference", " ms")
        for peer in (aiokafka, confluent)
        for name, figure in (("median", "p50_ms"), ("p99", "p99_ms"))
    ]
    described = f"aiokafka sends {traffic['rate']:,} keyed events a second. The first second is left out"
    return Suite(contenders, comparisons, described)
