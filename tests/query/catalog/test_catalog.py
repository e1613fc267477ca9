"""Targets and their types, in a partition manager's store."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from checkpoint_stores import FilePartitionManager
from eventproc import ConfigurationError, DamagedRecordError
from eventproc.query import QueryEngine
from tests.conftest import on_clouds

ROOT = "catalog/topics/topic-~41/"


def opened(manager, fields=None):
    engine = QueryEngine(partition_manager=manager)
    engine.open_target("A", fields)
    return engine


def index(manager):
    return json.loads(manager.read(f"{ROOT}index")[0])["versions"]


def racing_workers_agree(new_manager):
    def learn(number):
        engine = opened(new_manager())
        engine.send("A", [{"shared": [1, "one"][number % 2], f"own{number}": 1}])
        return engine.fields("A")["shared"]

    with ThreadPoolExecutor(6) as pool:
        (_,) = set(pool.map(learn, range(6)))
    manager = new_manager()
    assert len(opened(manager).fields("A")) == 7
    assert [each["version"] for each in index(manager)] == list(range(6))
    assert set(manager.list(f"{ROOT}schema-")) == {f"{ROOT}schema-{each['id']}" for each in index(manager)}


def test_racing_workers_agree_in_files(tmp_path):
    racing_workers_agree(lambda: FilePartitionManager(tmp_path))


@on_clouds("blob", "s3", "postgres")
def test_racing_workers_agree_in_the_cloud(cloud):
    racing_workers_agree(cloud.manager)


def test_a_write_whose_answer_was_lost_keeps_its_record(manager, monkeypatch):
    write, lost = manager.write, []

    def forgetful(key, data, version):
        stored = write(key, data, version)
        if key not in lost:
            lost.append(key)
            raise TimeoutError
        return stored

    monkeypatch.setattr(manager, "write", forgetful)
    opened(manager, {"v": "integer"})
    assert opened(manager).fields("A") == {"v": "integer"} and len(index(manager)) == 1


def test_a_declared_type_can_only_widen(manager):
    opened(manager).send("A", [{"v": "1"}])
    opened(manager, {"v": "integer"})
    opened(manager, {"v": "float"})
    with pytest.raises(ConfigurationError, match="the field v of topic 'A' is declared as float"):
        opened(manager, {"v": "string"})
    assert len(index(manager)) == 3


def test_events_with_ever_new_keys_cannot_grow_it_without_end(manager):
    engine = opened(manager)
    for start in range(0, 15_000, 3000):
        engine.send("A", [{f"k{n}": 1 for n in range(start, start + 3000)}])
    assert len(engine.fields("A")) == 10_000


@pytest.mark.parametrize("fault", ["missing", "checksum", "damaged"])
def test_a_broken_record_is_named_and_harms_no_other_target(manager, fault):
    opened(manager, {"v": "integer"})
    data, version = manager.read(key := f"{ROOT}schema-{index(manager)[0]['id']}")
    if fault == "missing":
        manager.delete(key)
    else:
        manager.write(key, data.replace(b"integer", b"string") if fault == "checksum" else data[:20], version)
    engine = QueryEngine(partition_manager=manager)
    with pytest.raises(DamagedRecordError, match=f"{key}.*{fault}"):
        engine.open_target("A")
    engine.open_target("B")
