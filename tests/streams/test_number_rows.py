"""The shortcuts for rows of numbers give the stored format's bytes, and the usual errors."""

import pytest

from eventproc import ConfigurationError
from eventproc.streams import SerdeError, Serdes, StreamsBuilder, Windows
from eventproc.streams.operators.number_rows import faster_reader, faster_writer
from eventproc.streams.operators.window_rows import WindowCodec
from eventproc.streams.windows import WindowShape
from eventproc.testing import TopologyTestDriver


@pytest.mark.parametrize("serde", [Serdes.short, Serdes.integer, Serdes.long])
@pytest.mark.parametrize("flagged", [False, True])
def test_a_row_is_the_timestamp_any_flag_and_the_serdes_bytes(serde, flagged):
    row = (7).to_bytes(8) + b"\1" * flagged + serde.serialize(-258)
    assert faster_writer(None, serde, flagged=flagged)(7, -258) == row
    assert faster_reader(None, serde, flagged=flagged)(row) == (7, -258)


def test_a_row_without_a_total_is_read_and_one_of_another_size_is_refused():
    read = WindowCodec(WindowShape("tumbling", 10), Serdes.text, Serdes.long).read_row
    assert read((7).to_bytes(8) + b"\0") == (7, None)
    with pytest.raises(ConfigurationError, match="stored state cannot be read as long"):
        read((7).to_bytes(8) + b"\1" + bytes(4))


@pytest.mark.parametrize("windowed", [False, True])
def test_a_total_may_be_none_but_not_too_large(windowed):
    builder, totals = StreamsBuilder(), []
    grouped = builder.stream("in", key_serde=Serdes.text, value_serde=Serdes.json).group_by_key()
    grouped = grouped.windowed_by(Windows.tumbling(10)) if windowed else grouped
    sums = grouped.aggregate(int, lambda _, n, total: total + n or None, value_serde=Serdes.short)
    sums.to_stream().foreach(lambda _, total: totals.append(total))
    driver = TopologyTestDriver(builder.build())
    for n in 5, -5, 32_767:
        driver.send("in", n, "a", timestamp=1)
    assert totals == [5, None, 32_767]
    with pytest.raises(SerdeError, match=r"cannot write a value in step .* as short"):
        driver.send("in", 1, "a", timestamp=1)
