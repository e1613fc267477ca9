"""What a running topology does about events that it cannot take."""

import pytest

from eventproc import ConfigurationError, FailurePolicy, PositionError
from eventproc.core.worker.dead_letters import parse_dead_letter
from eventproc.logs.kafka import fetcher
from eventproc.model.errors import RegistryError
from eventproc.streams import Processor, SerdeError, Serdes, StreamsBuilder
from tests.conftest import on_logs
from tests.support.helpers import stored_record, until
from tests.support.streams import TEXT, at_rest


def summing(bench, spy=lambda key, total: None):
    builder = StreamsBuilder()
    numbers = builder.stream(bench.source, key_serde=Serdes.text, value_serde=Serdes.json)
    totals = numbers.group_by_key().reduce(lambda total, n: total + n, name="totals")
    totals.to_stream().peek(spy).to(bench.sink)
    return builder


async def totals(bench, count):
    return [event.json() for event in await bench.output(count)]


async def test_an_undecodable_event_parks_its_partition_and_no_other(bench, manager, errors):
    await bench.create()
    await bench.send("1", "{oops", "2", key="k", partition=0)
    app = bench.app(summing(bench), on_failure=FailurePolicy(retries=1, backoff=0))
    async with app.running(manager, errors):
        await until(lambda: app.status().tasks["0"].state == "parked")
        await bench.send("10", key="j", partition=1)
        assert await totals(bench, 2) == [1, 10]
        await until(lambda: stored_record(manager, "@streams", group=bench.name)["parked"])
        status = app.status()
        assert status.alive and not status.healthy
        assert status.tasks["0"].positions == {(bench.source, "0"): 1} and status.tasks["0"].lag == 2
    error, context = errors[0]
    assert len(errors) == 2 and (context.topic, context.partition_id) == (bench.source, "0")
    assert "offset 1" in error.__notes__[0]


@on_logs("local", "kafka")
async def test_dead_letters_commit_with_the_output(bench, manager):
    await bench.create(1)
    await bench.send("1", "{oops", "2", '"text"', "[", "3", key="k")
    policy = FailurePolicy(retries=1, backoff=0, then="dead_letter", dead_letter_topic=bench.other)
    async with bench.app(summing(bench), on_failure=policy, exactly_once=True).running(manager) as app:
        assert await totals(bench, 3) == [1, 3, 6]
        await until(lambda: app.status().skipped == {(bench.source, "dead-lettered"): 3})
        await until(lambda: app.status().healthy)
    letters = [parse_dead_letter(event) for event in await bench.events(bench.other)]
    assert [(each.topic, each.event.body) for each in letters] == [
        (bench.source, body) for body in (b"{oops", b'"text"', b"[")
    ]


@pytest.mark.parametrize("exactly_once", [True, False])
async def test_policies_are_chosen_by_the_error(bench, manager, errors, exactly_once):
    await bench.create(1)
    await bench.log.create_topic(slow := f"{bench.name}.slow", 1)
    await bench.send("1", "{oops", "10", "20", "2", "30", key="k")

    def fussy(key, total):
        if total == 33:
            raise KeyError from RegistryError()
        if total > 10:
            raise TimeoutError if total == 11 else KeyError

    policies = [
        FailurePolicy(on=ValueError, retries=0, then="dead_letter", dead_letter_topic=bench.other),
        FailurePolicy(on=TimeoutError, retries=1, backoff=0, then="dead_letter", dead_letter_topic=slow),
        FailurePolicy(retries=0, then="skip"),
    ]
    app = bench.app(summing(bench, fussy), on_failure=policies, exactly_once=exactly_once)
    async with app.running(manager, errors):
        assert await totals(bench, 2) == [1, 3]
        await until(lambda: len(errors) == 5 and app.status().tasks["0"].state == "parked")
    assert [[each.body for each in await bench.events(to)] for to in (bench.other, slow)] == [
        [b"{oops"],
        [b"10"],
    ]
    told = [(context.offset, context.event.text()) for _, context in errors]
    assert told == [(1, "{oops"), (2, "10"), (2, "10"), (3, "20"), (5, "30")]


async def test_every_policy_is_checked(bench):
    last = FailurePolicy(timeout=1, then="defer", delays=(60,), dead_letter_topic=bench.source)
    with pytest.raises(ConfigurationError, match=r"(?s)interrupted.*cannot defer.*a topic being read"):
        bench.app(summing(bench), on_failure=[FailurePolicy(on=KeyError), last])


@pytest.mark.parametrize("exactly_once", [True, False])
async def test_what_a_failed_event_had_changed_is_taken_back(bench, manager, errors, exactly_once):
    await bench.create(1)
    await bench.send("1", "2", "100", "4", key="k")
    failures = [ConnectionError()] * 2

    def fussy(key, total):
        if total == 3 and failures:
            raise failures.pop()
        if total > 100:
            raise ValueError

    policy = FailurePolicy(retries=2, backoff=0.01, then="skip")
    async with bench.app(summing(bench, fussy), on_failure=policy, exactly_once=exactly_once).running(
        manager, errors
    ) as app:
        assert await totals(bench, 3) == [1, 3, 7]
        await until(lambda: app.status().skipped == {(bench.source, "failed"): 1})
    assert [type(error) for error, _ in errors] == [ConnectionError] * 2 + [ValueError] * 3


async def test_an_error_outside_the_policy_parks(bench, manager):
    await bench.create(1)
    await bench.send("1", key="k")
    policy = FailurePolicy(retries=0, then="skip", on=ValueError)
    async with bench.app(summing(bench, lambda *_: 1 / 0), on_failure=policy).running(manager) as app:
        await until(lambda: app.status().tasks["0"].state == "parked")
        assert isinstance(app.status().tasks["0"].error, ZeroDivisionError) and app.status().skipped == {}


@pytest.mark.parametrize("clock", ["event", "wall"])
async def test_no_event_is_skipped_for_a_timer_that_fails(bench, manager, errors, clock):
    await bench.create(1)
    failures = [ValueError()] * 4

    class Alarm(Processor):
        def process(self, key, value):
            if value == "set":
                self.context.set_timer(key, 50, clock)
            self.context.forward(key, value)

        def on_timer(self, key, timestamp):
            self.context.forward(key, "rang")
            if failures:
                raise failures.pop()

    builder = StreamsBuilder()
    builder.stream(bench.source, **TEXT).transform(Alarm).to(bench.sink)
    await bench.send("set", key="k", timestamp=1)
    await bench.send("innocent", key="k", timestamp=60)
    policy = FailurePolicy(retries=3, backoff=0.01, then="skip")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("eventproc.core.worker.failure_policy.MAX_PAUSE", 0.01)
        async with bench.app(builder, on_failure=policy).running(manager, errors) as app:
            assert sorted(event.text() for event in await bench.output(3)) == ["innocent", "rang", "set"]
            await until(lambda: app.status().healthy)
    assert len(errors) == 4


async def test_a_scheduled_call_that_fails_is_made_again(bench, manager):
    await bench.create(1)
    failures = [ValueError()] * 2

    class Beating(Processor):
        def __init__(self, context):
            context.schedule(0.2, self.beat, "event")

        def process(self, key, value):
            self.context.forward(key, value)

        def beat(self, at):
            if failures:
                raise failures.pop()
            self.context.forward(None, "beat")

    builder = StreamsBuilder()
    builder.stream(bench.source, **TEXT).transform(Beating).to(bench.sink)
    await bench.send("first", timestamp=1)
    async with bench.app(builder).running(manager) as app:
        await bench.output(1)
        await bench.send("second", timestamp=200)
        assert "beat" in [event.text() for event in await bench.output(3)]
        await until(lambda: app.status().healthy)


async def test_a_bad_row_of_a_global_table_costs_no_event(bench, manager, monkeypatch):
    monkeypatch.setattr("eventproc.core.worker.failure_policy.MAX_PAUSE", 0.05)
    await bench.create(1)
    await bench.send("{oops", key="k", topic=bench.other)
    await bench.send("sale", key="k")
    builder = StreamsBuilder()
    rates = builder.global_table(bench.other, key_serde=Serdes.text, value_serde=Serdes.json)
    builder.stream(bench.source, **TEXT).join(rates, "{} {}".format).to(bench.sink)
    policy = FailurePolicy(retries=0, backoff=0, then="skip")
    async with bench.app(builder, on_failure=policy).running(manager) as app:
        await until(lambda: bench.other in str(app.status().tasks["0"].error))
        await bench.send("7", key="k", topic=bench.other)
        assert [event.text() for event in await bench.output(1)] == ["sale 7"]


async def test_the_lag_of_a_parked_task_keeps_growing(bench, manager):
    await bench.create(1)
    await bench.send("{oops", *["1" * 100] * 2000, key="k")
    app = bench.app(summing(bench), on_failure=FailurePolicy(retries=0), max_buffered_bytes=64 << 10)
    async with app.running(manager):
        await until(lambda: app.status().tasks["0"].state == "parked")
        await bench.send(*["1"] * 1000, key="k")
        await until(lambda: app.status().tasks["0"].lag == 3001)


async def test_a_value_that_does_not_suit_the_sink_names_the_topic(bench, manager, errors):
    await bench.create(1)
    await bench.send("secret")
    builder = StreamsBuilder()
    builder.stream(bench.source, **TEXT).to(bench.sink, value_serde=Serdes.long)
    async with bench.app(builder).running(manager, errors):
        (error, *_) = await until(lambda: errors.of(SerdeError))
    assert f"a value for topic {bench.sink!r}, of type str, as long" in str(error) and "secret" not in str(
        error
    )


async def test_a_held_input_keeps_its_partner_waiting(bench, manager):
    await bench.create(1)
    broken = [True]

    def decode(data):
        if broken:
            raise ConnectionError("the schema registry is down")
        return data.decode()

    await bench.send("rate", key="k", topic=bench.other, timestamp=1)
    await bench.send("sale", key="k", timestamp=2)
    builder = StreamsBuilder()
    rates = builder.table(bench.other, key_serde=Serdes.text, value_serde=(str.encode, decode))
    builder.stream(bench.source, **TEXT).left_join(rates, "{} {}".format).to(bench.sink)
    async with bench.app(builder).running(manager) as app:
        await until(lambda: app.status().tasks["0"].state == "retrying")
        broken.clear()
        assert [event.text() for event in await bench.output(1)] == ["sale rate"]


@pytest.mark.parametrize("loss", ["deleted", "recreated"])
async def test_a_lost_position_parks_until_the_user_chooses(bench, manager, errors, loss):
    await bench.create(1)
    await bench.send("1", "2", key="k")
    async with bench.app(summing(bench), exactly_once=True).running(manager):
        await bench.output(2)
    if loss == "deleted":
        await bench.send("1000", "4", key="k")
        await bench.log.trim(bench.source, {0: 3})
    else:
        await bench.log.delete_topic(bench.source)
        await bench.log.create_topic(bench.source, 1)
        await bench.send("4", key="k")
    async with bench.app(summing(bench), exactly_once=True).running(manager, errors) as app:
        await until(lambda: app.status().tasks["0"].state == "parked" and errors)
        assert f"on_data_loss={{{loss!r}" in str(errors.of(PositionError)[0])
    async with bench.app(summing(bench), exactly_once=True, on_data_loss={loss: "earliest"}).running(
        manager
    ) as app:
        assert await totals(bench, 3) == [1, 3, 7]
        await at_rest(app, tasks=1)


@on_logs("kafka")
async def test_a_task_that_moves_to_a_worker_with_old_metadata_is_not_reset(bench, manager, monkeypatch):
    await bench.create(1)
    await bench.send("1", "2", key="k")
    async with bench.app(summing(bench), exactly_once=True).running(manager):
        await bench.output(2)
    await bench.send("4", key="k")
    check_identity, stale = fetcher.check_identity, ["a former topic"]

    def with_old_metadata(reader, identity):
        if reader.topic == bench.source and stale:
            identity = f"{identity.partition('/')[0]}/{stale.pop()}"
        return check_identity(reader, identity)

    monkeypatch.setattr(fetcher, "check_identity", with_old_metadata)
    app = bench.app(summing(bench), exactly_once=True, on_data_loss={"recreated": "earliest"})
    async with app.running(manager):
        assert await totals(bench, 3) == [1, 3, 7]
    assert not stale
