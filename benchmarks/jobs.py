"""The work of the streams suites. Peers' virtualenvs import this, so it needs only the standard library.

KafkaStreamsJobs.java has the same in Java. `expected` holds all contenders to the same bytes.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, Literal

Job = Literal["map", "count", "window", "regrouped count", "regrouped window", "join", "sliding"]
Order = dict[str, Any]

#: Orders are 1 ms apart, so a key has about five in a window.
WINDOW_MS = 50_000
_FIRST_MS = 1_700_000_000_000

#: The join and the sliding window have orders 10 ms apart, so that most of their state expires during a run.
#: Every contender gets the same grace, since their defaults differ.
JOIN_MS, SLIDING_MS, GRACE_MS = 60_000, 300_000, 120_000
#: Ends the name of the join's second topic, which has a payment for each order.
PAYMENTS = "-payments"

_to_json = json.JSONEncoder(separators=(",", ":")).encode


def is_large(order: Order) -> bool:
    """True of half of them."""
    return order["amount"] >= 50_000


def invoice(order: Order) -> dict[str, Any]:
    return {"order": order["id"], "customer": order["customer"], "cents": order["amount"] * 100}


def event_time(order: Order) -> int:
    """It rises within each partition, so no order is late."""
    return _FIRST_MS + order["id"]


def ordered_at(order: Order) -> int:
    return _FIRST_MS + 10 * order["id"]


def paid_at(payment: Order) -> int:
    """20 to 21 s after its order, so payments are a little out of order."""
    return ordered_at(payment) + 20_000 + payment["amount"] % 1000


def receipt(order: Order, payment: Order) -> dict[str, Any]:
    return {"order": order["id"], "payment": payment["id"], "cents": payment["amount"] * 100}


def new_key(order: Order) -> bytes:
    """It has nothing to do with the old one, so every task sends to every other."""
    return b"%d" % (order["amount"] // 10)


def expected(job: Job, events: Iterable[tuple[bytes, bytes]]) -> Iterator[tuple[bytes, bytes]]:
    """A job's output, by plain calculation. The aggregates emit every update."""
    if job in ("join", "sliding"):
        by_key = defaultdict(list)
        for key, body in events:
            by_key[key].append(json.loads(body))
        for key, orders in by_key.items():
            for result in (_receipts if job == "join" else _sliding_totals)(orders):
                yield key, _to_json(result).encode()
        return
    totals: Counter[object] = Counter()
    for key, body in events:
        order = json.loads(body)
        if job.startswith("regrouped"):
            key = new_key(order)
        if job.endswith("count"):
            totals[key] += 1
            yield key, b"%d" % totals[key]
        elif job.endswith("window"):
            start = event_time(order) // WINDOW_MS * WINDOW_MS
            # Counting gives the same updates in any order, which the last release needs behind a repartition.
            totals[key, start] += order["amount"] if job == "window" else 1
            window = {"start": start, "end": start + WINDOW_MS, "value": totals[key, start]}
            yield key, _to_json(window).encode()
        elif is_large(order):
            yield key, _to_json(invoice(order)).encode()


def _receipts(orders: list[Order]) -> Iterator[dict[str, Any]]:
    for order, payment in product(orders, orders):
        if 0 <= paid_at(payment) - ordered_at(order) <= JOIN_MS:
            yield receipt(order, payment)


def _sliding_totals(orders: list[Order]) -> Iterator[dict[str, Any]]:
    """An order is in the window that ends at it, and in those that start just after a recent one."""
    seen: list[tuple[int, int]] = []
    for order in orders:
        first = (now := ordered_at(order)) - SLIDING_MS
        starts = {first, *(time + 1 for time, _ in seen if time + 1 >= first)}
        seen.append((now, order["amount"]))
        for start in starts:
            total = sum(amount for time, amount in seen if time >= start)
            yield {"start": start, "end": start + SLIDING_MS, "value": total}
