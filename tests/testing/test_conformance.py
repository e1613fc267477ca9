"""Our four backends pass the kit, and subtly broken ones do not."""

import hashlib
import itertools
import re
import time
from collections import Counter
from functools import partialmethod

import boto3
import moto
import pytest
from azure.storage.blob import ContainerClient

from checkpoint_stores import FilePartitionManager, InMemoryPartitionManager, S3PartitionManager
from eventproc import ConfigurationError, PartitionManager
from eventproc.testing import check_partition_manager
from tests.conftest import on_clouds


def test_memory_passes_and_is_left_empty():
    manager = InMemoryPartitionManager()
    check_partition_manager(lambda: manager)
    assert manager.list("") == {}


@pytest.mark.slow
def test_files_pass(tmp_path):
    check_partition_manager(lambda: FilePartitionManager(tmp_path))


@on_clouds("blob", "s3")
def test_azurite_and_minio_pass(cloud, monkeypatch):
    # Pages as long as S3's, since filling one of 5,000 takes Azurite a minute.
    monkeypatch.setattr(
        ContainerClient, "list_blobs", partialmethod(ContainerClient.list_blobs, results_per_page=1000)
    )
    check_partition_manager(lambda: cloud.manager("some/prefix"))
    assert cloud.names() == []


@pytest.mark.slow
@pytest.mark.extra  # MinIO takes the same backend through the whole kit
def test_moto_passes_but_for_the_races():  # it does not make a conditional write atomic
    with moto.mock_aws():
        boto3.client("s3").create_bucket(Bucket="bucket")
        check_partition_manager(lambda: S3PartitionManager("bucket"), races=False, listing_size=1001)


class Sound(PartitionManager):
    """Each subclass gets one thing wrong."""

    def __init__(self, store):
        self.store = store
        self.own = {}

    def read(self, key):
        return self.store.read(key)

    def list(self, prefix):
        return self.store.list(prefix)

    def write(self, key, data, version):
        return self.store.write(key, data, version)

    def delete(self, key):
        self.store.delete(key)

    def force(self, key, data, version=None):
        self.store._records[key] = (data, version or hashlib.md5(data).hexdigest())
        return self.store._records[key][1]

    def version(self, key):
        return (self.store.read(key) or (None, None))[1]


class IgnoresCreateCondition(Sound):
    def write(self, key, data, version):
        return super().write(key, data, version) if version else self.force(key, data)


class IgnoresReplaceCondition(Sound):
    def write(self, key, data, version):
        return self.force(key, data) if version else super().write(key, data, version)


class RefusesOnlyThePreviousVersion(Sound):
    def write(self, key, data, version):
        written = super().write(key, data, version)
        if written:
            vars(self.store)[key] = version
        elif version and version != vars(self.store)[key]:
            return self.force(key, data)
        return written


class StoresWhatItRefuses(Sound):
    def write(self, key, data, version):
        if (written := super().write(key, data, version)) is None:
            self.force(key, data)
        return written


class RaisesOnConflict(Sound):
    def write(self, key, data, version):
        if version and version != self.version(key):
            raise KeyError(key)
        return super().write(key, data, version)


class ChecksThenWrites(Sound):
    def write(self, key, data, version):
        if self.version(key) != version:
            return None
        time.sleep(0.0001)
        return self.force(key, data)


class LocksOnlyItself(ChecksThenWrites):
    def write(self, key, data, version):
        with self.own.setdefault("lock", InMemoryPartitionManager()._lock):
            return super().write(key, data, version)


class Versioned(Sound):
    def write(self, key, data, version):
        with self.store._lock:
            if self.store._records.get(key, (None, None))[1] == version:
                return self.force(key, data, self.new_version(data, version))
        return None


class VersionsByTheSecond(Versioned):
    def new_version(self, data, old):
        return str(int(time.time()))


class VersionsStartAgain(Versioned):
    def new_version(self, data, old):
        return str(int(old or 0) + 1)


class VersionsAreNumbers(Versioned):
    def new_version(self, data, old):
        return time.monotonic_ns()


class ReadsInTwoSteps(Sound):
    def read(self, key):
        found = super().read(key)
        time.sleep(0.0002)
        return found and (found[0], self.version(key))

    def write(self, key, data, version):
        time.sleep(0.0001)
        return super().write(key, data, version)


class CachesReads(Sound):
    def read(self, key):
        return self.own.setdefault(key, super().read(key))

    def write(self, key, data, version):
        self.own.pop(key, None)
        return super().write(key, data, version)

    def delete(self, key):
        self.own.pop(key, None)
        super().delete(key)


class TakesEmptyForAbsent(Sound):
    def read(self, key):
        return found if (found := super().read(key)) and found[0] else None


class CutsLargeRecords(Sound):
    def write(self, key, data, version):
        return super().write(key, data[: 4 << 20], version)


class CutsLongKeys(Sound):
    def read(self, key):
        return super().read(key[:255])

    def write(self, key, data, version):
        return super().write(key[:255], data, version)


class ListsOnePage(Sound):
    def list(self, prefix):
        return dict(itertools.islice(super().list(prefix).items(), 1000))


class QuotesListedVersions(Sound):
    def list(self, prefix):
        return {key: f'"{version}"' for key, version in super().list(prefix).items()}


class ListsWithWildcards(Sound):
    def list(self, prefix):
        pattern = re.escape(prefix).replace("_", ".")
        return {key: version for key, version in super().list("").items() if re.match(pattern, key)}


class HidesWhatIsBelowARecord(Sound):
    def list(self, prefix):
        return {key: at for key, at in super().list(prefix).items() if not self.read(key.rpartition("/")[0])}


class ListsDirectories(Sound):
    def list(self, prefix):
        listed = super().list(prefix)
        return {
            folder: "0" for key in listed if (folder := key.rpartition("/")[0]).startswith(prefix)
        } | listed


class DeletesByPrefix(Sound):
    def delete(self, key):
        for each in [key, *self.list(f"{key}/")]:
            super().delete(each)


class RaisesOnSecondDelete(Sound):
    def delete(self, key):
        del self.store._records[key]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "words"),
    [
        (IgnoresCreateCondition, "create: a second create"),
        (IgnoresReplaceCondition, "replace: a replace with a stale"),
        (RefusesOnlyThePreviousVersion, "versions: a replace with any former version"),
        (StoresWhatItRefuses, "a refused create must change nothing"),
        (RaisesOnConflict, "replace: it raised KeyError"),
        (ChecksThenWrites, "racing writes: of 16 racing"),
        (LocksOnlyItself, "racing writes: of 16 racing"),
        (VersionsByTheSecond, "versions: other data"),
        (VersionsStartAgain, "versions: other data"),
        (VersionsAreNumbers, "a version as a str"),
        (ReadsInTwoSteps, "racing reads"),
        (CachesReads, "sharing: a read must show"),
        (TakesEmptyForAbsent, "data: a record of 0 bytes"),
        (CutsLargeRecords, "data: a record of 8,388,608 bytes"),
        (CutsLongKeys, "keys: .* a record of its own"),
        (ListsOnePage, "long listing: .* lacks 100"),
        (QuotesListedVersions, "spelt the same"),
        (ListsWithWildcards, "keys: a listing of 'a_' must not hold"),
        (HidesWhatIsBelowARecord, "keys: a listing of '' lacks"),
        (ListsDirectories, "keys: a listing of '' must not hold"),
        (DeletesByPrefix, "delete: a delete must leave"),
        (RaisesOnSecondDelete, "delete: it raised KeyError"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_kit_names_what_a_broken_backend_gets_wrong(backend, words, monkeypatch):
    monkeypatch.setattr("eventproc.testing.conformance._PAUSES", [0])
    store = InMemoryPartitionManager()
    with pytest.raises(AssertionError, match=f"(?s){backend.__name__} breaks the contract.*{words}"):
        check_partition_manager(lambda: backend(store), listing_lag=0)


def test_the_kit_allows_what_the_contract_does():
    class Awkward(Versioned):
        """Its versions are hashes, its listings lag, and it loses replies."""

        def new_version(self, data, old):
            return None

        def write(self, key, data, version):
            written = super().write(key, data, version)
            calls[key] += 1
            if calls[key] == 3 and (written or data == b"1"):
                raise ConnectionError
            return written

        def list(self, prefix):
            listed, self.own[prefix] = self.own.get(prefix, {}), super().list(prefix)
            return listed

    store, calls = InMemoryPartitionManager(), Counter()
    check_partition_manager(lambda: Awkward(store), listing_lag=1)


def test_the_kit_takes_a_function():
    with pytest.raises(ConfigurationError, match="lambda"):
        check_partition_manager(InMemoryPartitionManager())
