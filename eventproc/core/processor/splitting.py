"""Where a failed batch is cut, to find the event at fault."""

from itertools import pairwise

from eventproc.model.errors import SerdeError
from eventproc.model.events import EventData


def unreadable(events: list[EventData], error: BaseException | None) -> EventData | None:
    """The event that `error` could not decode, if it is one of these.

    It is cut out at once, since halving alone takes ten failures for 500 events, and under `checkpoint_in`
    each costs a fresh instance and a fetch. This is only a hint: the event must still fail alone.
    """
    if error and not isinstance(error, SerdeError):
        error = error.__cause__
    if isinstance(error, SerdeError) and (place := error._place):  # noqa: SLF001
        return next((event for event in events if event._place() == place), None)  # noqa: SLF001
    return None


def parts(first: int, end: int, suspect: int | None) -> list[range]:
    """Cut the range in the middle, and around `suspect`. The former bounds the depth if all events fail."""
    cuts = {first, (first + end) // 2, end}
    if suspect is not None and first <= suspect < end:
        cuts |= {suspect, suspect + 1}
    return [range(*each) for each in pairwise(sorted(cuts))]
