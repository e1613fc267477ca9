"""Every scalar function, by its name in upper case."""

from eventproc.query.sql.functions import (
    arrays_and_maps,
    binary,
    dates,
    json_text,
    maths,
    strings,
    timestamps,
    urls,
)
from eventproc.query.sql.functions.binding import Binder

SCALARS: dict[str, Binder] = {
    **maths.FUNCTIONS,
    **strings.FUNCTIONS,
    **json_text.FUNCTIONS,
    **arrays_and_maps.FUNCTIONS,
    **timestamps.FUNCTIONS,
    **dates.FUNCTIONS,
    **urls.FUNCTIONS,
    # After `strings`, some of whose functions it extends.
    **binary.FUNCTIONS,
}
