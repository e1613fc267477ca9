"""Sends numbered events with keys at a steady rate, and remembers which were acknowledged."""

import time

from eventproc import EventData, EventHubClient, LogError
from tests.chaos.worker import RETRY

_KEYS = 499
_LARGEST_SEND = 2000


class Sender:
    def __init__(self, url, topic, rate):
        #: Each acknowledged send's numbers, as (first, one past the last).
        self.acknowledged = []
        self.count = 0
        #: The events of these may or may not be in the log, and are not sent again.
        self.failed_sends = 0
        self._url, self._topic, self._rate = url, topic, rate

    def run(self, stop):
        began, first = time.monotonic(), 0
        with EventHubClient(self._url, self._topic, retry=RETRY) as client:
            while not stop.wait(0.05):
                end = min(int((time.monotonic() - began) * self._rate), first + _LARGEST_SEND)
                self._send(client, first, end)
                first = end

    def _send(self, client, first, end):
        try:
            client.send_blocking([EventData(str(n), key=f"k{n % _KEYS}") for n in range(first, end)])
        except LogError as error:
            self.failed_sends += 1
            print(f"a send failed: {error}", flush=True)
        else:
            self.acknowledged.append((first, end))
            self.count += end - first
