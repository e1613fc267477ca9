"""Deletes what a stopped app has stored."""

import asyncio
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from eventproc.coordination.groups import GroupReader
from eventproc.coordination.store import PartitionManager
from eventproc.logs import open_log
from eventproc.model.errors import ConfigurationError, StoreError
from eventproc.streams.plan import Plan
from eventproc.streams.runtime.records import AppRecords
from eventproc.streams.runtime.settings import GROUP_TOPIC, StreamsSettings
from eventproc.streams.runtime.topics import internal_topics
from eventproc.streams.state.file import SUFFIX


async def delete_app(
    settings: StreamsSettings, plan: Plan, manager: PartitionManager, *, unused_only: bool
) -> None:
    """The manifest goes last, so that after a failure the app refuses to start, and this can be repeated."""
    records, log = AppRecords(manager, settings), open_log(settings.connection, settings.max_buffered_bytes)
    await _check_stopped(records, settings)
    manifest, version = await records.manifest()
    known, used = manifest.topics if manifest else {}, internal_topics(plan)
    try:
        for topic in known.keys() - used.keys() if unused_only else {*known, *used}:
            await log.delete_topic(topic)
        if unused_only:
            kept = {topic: each for topic, each in known.items() if topic in used}
            if manifest and not await records.save(replace(manifest, topics=kept), version):
                raise StoreError(
                    "the app was started while its unused topics were deleted; stop it, and repeat this"
                )
            return
        if settings.exactly_once or manifest is None or manifest.transactional:
            await log.delete_positions(settings.positions_group)
    finally:
        await log.close()
    for key in sorted(await records.call(manager.list, records.keys.root), key=records.manifest_key.__eq__):
        await records.call(manager.delete, key)
    if settings.state_dir:
        await asyncio.to_thread(_delete_files, settings.state_dir)


async def _check_stopped(records: AppRecords, settings: StreamsSettings) -> None:
    """A worker that was killed looks alive in the store, until it has been watched for its lease."""
    reader = GroupReader(records.manager, GROUP_TOPIC, settings.consumer_group)
    while True:
        members = (await records.call(lambda _: reader.read(), records.keys.plan)).members
        if alive := [name for name, member in members.items() if member.state == "alive"]:
            record = members[alive[0]].record
            raise ConfigurationError(
                f"app {settings.consumer_group!r} is running on {record and record.address}: stop all its "
                "workers first"
            )
        if all(member.state == "dead" for member in members.values()):
            return
        await asyncio.sleep(min(settings.interval, 0.5))


def _delete_files(directory: Path) -> None:
    for path in directory.glob(f"*{SUFFIX}*"):
        path.unlink(missing_ok=True)
    with suppress(OSError):  # absent, or it has files that are not ours
        directory.rmdir()
