"""A worker process that defers: python deferring_worker.py URL TOPIC STORE MODE.

An event's body says how many of its attempts fail. One that succeeds is sent on, or with the mode "rows"
becomes a row in the store's database.
"""

import logging
import sys

import psycopg

from eventproc import EventData, EventProcessor, FailurePolicy, PartitionManager, PartitionProcessor


def main(url, topic, store, mode):
    class Flaky(PartitionProcessor):
        def initialize(self):
            self.db = psycopg.connect(store, autocommit=True) if mode == "rows" else None

        def process_event(self, event):
            if event.attempt <= int(event.body):
                raise TimeoutError
            if self.db:
                with self.db.transaction():
                    self.checkpoint_in_blocking(self.db, event)
                    self.db.execute("INSERT INTO done VALUES (%s, %s)", (event.key, event.attempt))
            else:
                self.send_blocking(EventData(str(event.attempt), event.key), topic=f"{topic}.out")
                self.update_checkpoint(event)

        def close(self, reason):
            if self.db:
                self.db.close()

    logging.getLogger("eventproc").setLevel(logging.CRITICAL)
    policy = FailurePolicy(0, 0, "defer", TimeoutError, f"{topic}.dead", delays=(0.3, 1))
    options = {"load_balancing": {"interval": 0.25, "lease_duration": 3}, "checkpoint_interval": 2}
    processor = EventProcessor(
        url, "g", Flaky, topic, on_failure=policy, exactly_once=mode == "exactly_once", **options
    )
    processor.run(PartitionManager.from_url(store))


if __name__ == "__main__":
    main(*sys.argv[1:])
