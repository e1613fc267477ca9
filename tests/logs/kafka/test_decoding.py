"""Decoding record batches, with no broker."""

import asyncio
import copy
import pickle
import random
import struct

import pytest
from aiokafka.codec import zstd_encode
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.legacy_records import LegacyRecordBatchBuilder
from aiokafka.record.util import calc_crc32c

from eventproc import EventData, LogError
from eventproc.logs.buffers import Buffers
from eventproc.logs.codec import records
from eventproc.logs.kafka import decoding, decompression
from eventproc.logs.kafka.decoding import decode_batches
from tests.conftest import codec_named
from tests.support import batches

pytestmark = pytest.mark.usefixtures("codec")


@pytest.fixture(params=["python", "compiled"])
def codec(request, monkeypatch):
    monkeypatch.setattr(decoding, "codec", codec_named(request.param))


def reader_at(offset=0, budget=1 << 20):
    return Buffers(budget).open("t", 0, offset, asyncio.Event())


def decoded(data, offset=0):
    reader = reader_at(offset)
    decode_batches(reader, bytes(data), [])
    return [event for _ in range(10) for event in reader.take(2)]


@pytest.mark.parametrize("start", [0, 1])
def test_a_header_name_that_is_not_utf8_loses_no_event(start):
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 1 << 20)
    for n in range(6):
        builder.append(n, 1000 + n, None, b"%d" % n, [("XX" if n == 3 else "ok", None if n == 4 else b"v")])
    data = builder.build().replace(b"XX", b"\xffa")
    struct.pack_into(">I", data, 17, calc_crc32c(bytes(data[21:])))
    events = decoded(data, start)
    assert [(e.offset, e.timestamp, e.key, e.body) for e in events] == [
        (n, 1000 + n, None, b"%d" % n) for n in range(start, 6)
    ]
    assert [event.headers for event in events[-3:]] == [{"\ufffda": b"v"}, {"ok": None}, {"ok": b"v"}]


@pytest.mark.parametrize("codec", ["python"], indirect=True)
def test_lean_events_have_every_field_and_keep_a_bounded_amount_alive(monkeypatch):
    def batch(base):
        builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 1 << 20)
        for n in range(10):
            builder.append(n, base + n, None, bytes(1000), [("XX" if n == 3 else "n", b"%d" % (base + n))])
        data = builder.build().replace(b"XX", b"\xffa") if base == 10 else builder.build()
        struct.pack_into(">q", data, 0, base)
        struct.pack_into(">I", data, 17, calc_crc32c(bytes(data[21:])))
        return bytes(data)

    monkeypatch.setattr(records, "MAX_PINNED", 35_000)
    monkeypatch.setattr(decoding, "_RUN_BYTES", 1)
    buffers = Buffers(1 << 20)
    reader = buffers.open("t", 0, 0, asyncio.Event())
    decode_batches(reader, b"".join(map(batch, range(0, 100, 10))), [])
    events = reader.take(1000)
    assert 20_000 < buffers.pinned <= 35_000 and not reader.wants_details
    for each in events, copy.deepcopy(events), pickle.loads(pickle.dumps(events)):
        assert [(e.offset, e.timestamp, e.raw_headers[0][1], e.topic) for e in each] == [
            (n, n, b"%d" % n, "t") for n in range(100)
        ]
    assert isinstance(events[0], EventData) and reader.wants_details
    del events
    assert buffers.pinned == 0


@pytest.mark.parametrize("compression", range(4))
def test_message_sets_from_old_brokers_are_read(compression):
    builder = LegacyRecordBatchBuilder(1, compression, 1 << 20)
    for n in range(4):
        builder.append(n, 1000, b"k", b"%d" % n)
    data = builder.build()
    if compression:  # a broker gives the wrapper the offset of its last message
        struct.pack_into(">q", data, 0, 3)
    data += batches.batch(4, [batches.record(0, value=b"4")])
    assert [(event.offset, event.body) for event in decoded(data, 2)] == [(2, b"2"), (3, b"3"), (4, b"4")]


def reader_of(offsets, body, start):
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 1 << 30)
    for n in offsets:
        builder.append(n, 1000 + n, f"k{n}".encode(), body(n), [("h", str(n).encode())])
    reader = Buffers(64 << 20).open("t", 0, start, asyncio.Event())
    return reader, bytes(builder.build())


@pytest.mark.parametrize("seed", range(10))
def test_compressing_a_buffered_batch_changes_no_event(seed):
    rng = random.Random(seed)
    offsets = sorted(rng.sample(range(3000), 1000))  # with gaps, as after compaction
    bodies = {n: rng.choice([None, b"", b"x" * rng.choice([10, 1000, 3000]), b"y" * 100]) for n in offsets}
    bodies[rng.choice(offsets)] = b"z" * 200_000
    reader, raw = reader_of(offsets, bodies.get, start := rng.randrange(1000))
    decode_batches(reader, raw, [])
    events, before = reader.take(rng.randrange(300)), reader.held
    reader.compress()
    assert reader.held < before / 5
    while more := reader.take(rng.randint(1, 200)):
        events += more
    assert [(e.offset, e.timestamp, e.key, e.body, e.headers["h"]) for e in events] == [
        (n, 1000 + n, f"k{n}".encode(), bodies[n], str(n).encode()) for n in offsets if n >= start
    ]
    assert (reader.position, reader.held) == (offsets[-1] + 1, 0)


@pytest.mark.parametrize("first_seed", [0, 50, 100])
def test_a_reply_gives_its_committed_events_however_it_is_fetched_and_taken(first_seed, monkeypatch):
    monkeypatch.setattr(decoding, "_MIN_COMPRESSIBLE", 1)
    for seed in range(first_seed, first_seed + 50):
        log = batches.RandomLog(rng := random.Random(seed))
        monkeypatch.setattr(decoding, "_RUN_BYTES", rng.choice([1, 300, 64 << 10]))
        start = max(0, log.end - rng.randint(1, 200))
        reader, events = reader_at(start, rng.choice([4000, 1 << 20])), []
        while reader.position < log.end:
            decode_batches(reader, *log.fetch(reader.fetch_offset, rng.choice([1, 500, 1 << 20])))
            if rng.random() < 0.2:
                reader.compress()
            events += reader.take(rng.randint(1, 30))
            if rng.random() < 0.1:
                reader.drop(keep=rng.choice([0, 2000]))
            assert not reader.failure, seed
        assert list(map(batches.fields, events)) == [each for each in log.committed if each[0] >= start], seed
        assert all(reader.epoch_before(e.offset + 1) == log.epochs[e.offset] for e in events), seed


def one_by_one(count):
    return [batches.batch(n, [batches.record(0, value=bytes(100))], time=1000 * n) for n in range(count)]


@pytest.mark.parametrize("compressed", [False, True])
def test_small_batches_share_a_chunk_and_lag_still_counts_from_the_next_one(compressed):
    decode_batches(reader := reader_at(), b"".join(one_by_one(300)), [])
    assert len(reader._chunks) == 1
    if compressed:
        reader.compress()
    assert (len(reader.take(200)), reader.next_timestamp) == (200, 200_000)
    assert (len(reader.take(200)), reader.next_timestamp, reader.last_timestamp) == (100, -1, 299_000)


def test_the_events_before_a_corrupt_batch_are_read_and_the_error_names_that_batch():
    data = one_by_one(10)
    data[7] = data[7][:-2] + b"!\0"
    with pytest.raises(LogError, match=r"offset 7 of topic 't' partition 0 is corrupt \(its CRC"):
        decode_batches(reader := reader_at(), b"".join(data), [])
    assert ([event.offset for event in reader.take(100)], reader.fetch_offset) == (list(range(7)), 7)


@pytest.mark.parametrize("deltas", [[16, 1, 2, 3], [0, 0, 0, 0]])
def test_offsets_that_do_not_rise_are_reported_and_do_not_repeat(deltas):
    encoded = [batches.record(n, headers=[(b"\xff", None)]) for n in deltas]
    decode_batches(reader := reader_at(), batches.batch(0, encoded), [])
    assert len([event for _ in range(10) for event in reader.take(1)]) == 1
    assert "its offsets do not rise" in str(reader.failure)


@pytest.mark.parametrize("damage", ["count", "length"])
def test_a_malformed_batch_with_a_right_crc_is_reported(damage):
    encoded = [batches.record(n, value=bytes(2000)) for n in range(100)]
    encoded[-1] = b"" if damage == "count" else encoded[-1][:-5]
    with pytest.raises(LogError, match="is corrupt"):
        decode_batches(reader := reader_at(), batches.batch(0, encoded), [])
        held = reader.held
        reader.compress()
        assert reader.held == held and not reader.take(200)
        raise reader.failure


@pytest.mark.parametrize("compression", batches.COMPRESSORS)
@pytest.mark.parametrize("size", [900_000, 2_000_000, 4_000_000])
def test_a_batch_may_decompress_to_the_budget_and_no_further(compression, size, monkeypatch):
    monkeypatch.setattr(decoding, "MIN_LIMIT", 1 << 20)
    large = batches.batch(1, [batches.record(0, value=bytes(size))], compression=compression)
    decode_batches(reader := reader_at(budget=3 << 20), one_by_one(1)[0] + large, [])
    sizes = [len(event.body) for event in reader.take(10)]
    if size < 3 << 20:
        assert (sizes, reader.failure) == ([100, size], None)
    else:
        assert (sizes, reader.position) == ([100], 1)
        assert "offset 1 of topic 't' partition 0 takes more than 3 MiB" in str(reader.failure)
        assert "raise max_buffered_bytes" in str(reader.failure)


def test_a_budget_that_is_larger_than_memory_still_reads_large_batches():
    large = batches.batch(0, [batches.record(0, value=bytes(2_000_000))], compression="zstd")
    decode_batches(reader := reader_at(budget=1 << 60), large, [])
    assert [len(event.body) for event in reader.take(10)] == [2_000_000]


def test_a_lack_of_memory_is_not_called_corruption(monkeypatch):
    monkeypatch.setattr(decompression, "_GROWTH", 1 << 40)
    large = batches.batch(0, [batches.record(0, value=bytes(2_000_000))], compression="zstd")
    with pytest.raises(LogError, match="no memory left to read the batch at offset 0 of topic 't'"):
        decode_batches(reader_at(budget=1 << 60), large, [])


def test_an_old_message_set_has_the_same_limit(monkeypatch):
    monkeypatch.setattr(decoding, "MIN_LIMIT", 1 << 20)
    builder = LegacyRecordBatchBuilder(1, 1, 1 << 30)
    builder.append(0, 1000, None, bytes(2_000_000))
    decode_batches(reader := reader_at(), bytes(builder.build()), [])
    assert "takes more than 1 MiB" in str(reader.failure) and "start at offset 1" in str(reader.failure)


@pytest.mark.parametrize("compression", batches.COMPRESSORS)
def test_compressed_data_that_is_cut_short_is_corrupt(compression):
    body = random.Random(1).randbytes(300)
    whole = batches.batch(0, [batches.record(0, value=body)], compression=compression)
    with pytest.raises(LogError, match="is corrupt"):
        decode_batches(reader := reader_at(), batches.sealed(whole[:-40]), [])
        assert not reader.take(1)
        raise reader.failure


@pytest.mark.parametrize("cut", [0, 5])
def test_a_zstd_batch_of_several_frames_is_read_whole(cut):
    header = batches.batch(0, [b""] * 2, compression="zstd")[:61]
    plain = batches.record(0, value=b"one") + batches.record(1, value=b"two")
    frames = [zstd_encode(part) for part in (plain[:cut], plain[cut:])]
    assert [event.body for event in decoded(batches.sealed(b"".join([header, *frames])))] == [b"one", b"two"]


def test_headers_count_against_the_budget():
    many = [batches.record_of_headers(n, 2000) for n in range(50)]
    decode_batches(reader := reader_at(), batches.batch(0, many), [])
    assert 1 < len(reader.take(50)) < 5


def test_a_record_whose_headers_exceed_the_limit_stops_the_reader_at_its_own_batch():
    too_many = batches.batch(3, [batches.record(0), batches.record_of_headers(1, 700_000)])
    decode_batches(reader := reader_at(), b"".join(one_by_one(3)) + too_many, [])
    assert [event.offset for event in reader.take(10)] == [0, 1, 2]
    assert "offset 3 of topic 't' partition 0 takes more than 64 MiB" in str(reader.failure)
    assert "start at offset 5" in str(reader.failure)


@pytest.mark.parametrize("codec", ["python"], indirect=True)
def test_events_with_many_headers_are_not_lean_since_one_look_would_build_all_of_them():
    many = [batches.record_of_headers(n, 2000) for n in range(100)]
    decode_batches(reader := reader_at(), batches.batch(0, many), [])
    assert reader.take(1) and reader.buffers.pinned == 0
