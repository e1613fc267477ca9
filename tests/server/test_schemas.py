"""Seeing and repairing schemas: in the store, through the admin API, and on the command line."""

import json
import shutil
import subprocess
import sys

import msgspec
import pytest

from checkpoint_stores import FilePartitionManager
from eventproc import ConfigurationError, DamagedRecordError, PartitionManager
from eventproc.query import QueryEngine
from eventproc.query.catalog.store import CatalogStore
from eventproc.server.engine.command_log import CatalogState
from eventproc.server.engine.schema_admin import SchemaAdmin, Upload
from tests.conftest import extra
from tests.support import cli as support
from tests.support import object_stores
from tests.support.query_server import running_server
from tests.support.sql import Wire, eventually

cli = support.cli


def command(*words, status=0, text=None):
    words = [sys.executable, "-m", "eventproc", *map(str, words)]
    done = subprocess.run(words, capture_output=True, text=True, input=text)
    assert done.returncode == status, done
    return done.stdout


def overwrite(manager, key, data):
    assert manager.write(key, data, manager.read(key)[1])


def everything(manager):
    return {key: manager.read(key)[0] for key in manager.list("catalog/topics/")}


@pytest.fixture(params=["file", extra("blob"), extra("s3")])
def store(request, tmp_path, monkeypatch):
    if request.param == "file":
        yield f"file://{tmp_path}/store"
        return
    port = request.getfixturevalue({"blob": "azurite", "s3": "minio"}[request.param])
    with object_stores.new_space(request.param, port, False, monkeypatch) as space:
        yield space.url


@pytest.mark.slow
def test_a_broken_stream_is_found_and_mended_while_the_others_run(store, tmp_path):
    manager, path = PartitionManager.from_url(store), "/admin/v2/schemas/public/default/BAD"
    with running_server(tmp_path, store=store) as server, Wire(server) as wire:
        for name in "BAD", "GOOD":
            wire.ksql(
                f"""CREATE STREAM {name} (k STRING KEY) WITH (PARTITIONS = 1);
                INSERT INTO {name} VALUES ('a');
                CREATE TABLE {name}_N AS SELECT k, COUNT(*) FROM {name} GROUP BY k;"""
            )
        columns = [{"name": "k", "type": "STRING", "key": True}, {"name": "n", "type": "INT"}]
        assert wire.call(f"{path}/schema", {"columns": columns})["version"] == 1
        first, second = (each["location"] for each in wire.call(f"{path}/metadata")["index"])
    manager.delete(first)
    overwrite(manager, second, manager.read(second)[0].replace(b"INTEGER", b"BIGINT"))
    offline = json.loads(command("schemas", "get-metadata", "BAD", "--store", store))
    assert [(it["location"], it["status"]) for it in offline["index"]] == [
        (first, "missing"),
        (second, "corrupt"),
    ]
    assert "schemas repair BAD" in command("doctor", "--store", store, status=1)

    with running_server(tmp_path, store=store) as server, Wire(server) as wire:

        def states():
            return [each["state"] for each in wire.ksql("SHOW QUERIES;")[0]["queries"]]

        pointer = "eventproc schemas get-metadata BAD"
        assert pointer in wire.refused("SELECT * FROM bad;", 50000, "/query-stream")
        assert pointer in wire.refused("INSERT INTO bad VALUES ('a');", 50000)
        eventually(states, ["ERROR", "RUNNING"])
        assert pointer in wire.call("/admin/v2/queries")["queries"][0]["error"]
        assert wire.call(f"{path}/metadata") == offline and offline["info"] == offline["index"][1]
        health = {each["topic"]: each["status"] for each in wire.call("/admin/v2/schemas")["schemas"]}
        assert health == {"BAD": "broken", "BAD_N": "ok", "GOOD": "ok", "GOOD_N": "ok"}
        wire.insert("good", [{"k": "a"}])
        eventually(lambda: wire.rows("SELECT * FROM good_n;"), [["a", 2]])

        before = everything(manager)
        assert len(wire.call(f"{path}/repair", {"dry_run": True})["actions"]) == 2
        assert everything(manager) == before
        assert command("schemas", "repair", "BAD", "--store", store).count("did restore") == 2
        assert set(before.values()) < set(everything(manager).values())
        wire.insert("bad", [{"k": "a"}])
        eventually(lambda: wire.rows("SELECT * FROM bad_n;"), [["a", 2]])
        assert states() == ["RUNNING", "RUNNING"]
        assert wire.call(f"{path}/schema")["columns"][1]["type"] == "INTEGER"


class Topic:
    """Three versions of the schema of topic t."""

    def __init__(self, manager):
        self.manager, self.admin = manager, SchemaAdmin(CatalogStore(manager))
        engine = QueryEngine(partition_manager=manager)
        engine.open_target("t", {"a": "integer"})
        engine.send("t", [{"b": "x"}])
        self.upload(id="INT KEY", n="INT", s="STRUCT<x INT, y ARRAY<INT>>")
        self.keys = [each["location"] for each in self.admin.metadata("t")["index"]]
        self.index = "catalog/topics/topic-t/index"

    def upload(self, fields=None, **columns):
        listed = [
            {"name": name, "type": kind.removesuffix(" KEY"), "key": kind.endswith(" KEY")}
            for name, kind in columns.items()
        ]
        return self.admin.upload(
            "t", msgspec.convert({"columns": listed, "fields": fields}, Upload), CatalogState()
        )

    def repair(self):
        before = set(everything(self.manager).values())
        done = self.admin.repair("t", False, CatalogState())
        assert before <= set(everything(self.manager).values())
        assert self.admin.repair("t", False, CatalogState())["actions"] == []
        return done

    def statuses(self):
        return {each["version"]: each["status"] for each in self.admin.metadata("t")["index"]}


@pytest.fixture
def t(tmp_path):
    return Topic(FilePartitionManager(tmp_path / "store"))


def test_declared_inferred_and_uploaded_schemas_are_versions_of_one_topic(t):
    assert [t.admin.get("t", n)["origin"] for n in range(3)] == ["declared", "inferred", "uploaded"]
    current = t.admin.get("t", None)
    assert (current["fields"], current["inferred_fields"]) == ({"a": "integer"}, {"b": "string"})
    assert t.admin.upload("t", msgspec.convert(current, Upload), CatalogState()) == current
    assert (
        t.upload(id="INT KEY", n="BIGINT", s="STRUCT<x DOUBLE, y ARRAY<INT>, z INT>", more="STRING")[
            "version"
        ]
        == 3
    )


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"n": "STRING"}, "the field N is INTEGER"),
        ({"n": None}, "the field N is left out"),
        ({"id": "BIGINT KEY"}, "the field ID would change the key"),
        ({"k": "INT KEY"}, "the field K would change the key"),
        ({"s": "STRUCT<x INT, y ARRAY<BOOLEAN>>"}, r"the field S->Y\[\] is"),
        ({"s": "STRUCT<x INT>"}, "the field S is"),
        ({"fields": {"a": "string"}}, "the field a of topic"),
        ({"fields": {"N": "boolean"}}, "the field N cannot be both"),
        ({"`a`": "STRING"}, "the field a cannot be both"),
        ({"x": "MONEY"}, "the type of column X"),
        ({"rowtime": "BIGINT"}, "no column can be called"),
    ],
)
def test_a_change_that_would_break_readers_is_refused(t, change, said):
    columns = {"id": "INT KEY", "n": "INT", "s": "STRUCT<x INT, y ARRAY<INT>>"} | change
    with pytest.raises(ConfigurationError, match=said):
        t.upload(**{name: kind for name, kind in columns.items() if kind})
    assert len(t.statuses()) == 3


@pytest.mark.parametrize("fault", ["missing", "corrupt"])
def test_a_broken_index_is_named_and_rebuilt(t, fault):
    current = t.admin.get("t", None)
    t.manager.delete(t.index) if fault == "missing" else overwrite(t.manager, t.index, b"{")
    t.manager.delete(t.keys[1])
    for call in (
        lambda: t.admin.metadata("t"),
        lambda: QueryEngine(partition_manager=t.manager).open_target("t"),
    ):
        with pytest.raises(DamagedRecordError, match=f"its index, '{t.index}', is {fault}"):
            call()
    assert t.admin.listing(CatalogState())[0]["status"] == "broken"
    assert f"rebuild the {fault} index" in t.repair()["actions"][0]
    assert t.statuses() == dict.fromkeys(range(3), "ok") and t.admin.get("t", None) == current


@pytest.mark.parametrize(
    "edit",
    [
        lambda index: index.update(topic="other"),
        lambda index: index.update(format=0),
        lambda index: index["versions"].pop(),
        lambda index: index["versions"].clear(),
        lambda index: index["versions"].reverse(),
        lambda index: index["versions"][1].update(id=7),
        lambda index: index["versions"][1].update(checksum="0"),
    ],
)
def test_an_index_that_can_be_read_and_is_wrong_costs_no_version(t, edit):
    before = [t.admin.get("t", n) for n in (0, 1, 2, None)]
    edit(index := json.loads(t.manager.read(t.index)[0]))
    overwrite(t.manager, t.index, json.dumps(index).encode())
    assert t.repair()["lost_versions"] == []
    assert [t.admin.get("t", n) for n in (0, 1, 2, None)] == before and len(t.statuses()) == 3


def test_records_that_are_swapped_or_have_another_checksum_are_restored(t):
    first, second, third = (t.manager.read(key)[0] for key in t.keys)
    for key, data in zip(t.keys, [second, first, third.replace(b'sum": "', b'sum": "0')], strict=True):
        overwrite(t.manager, key, data)
    assert set(t.statuses().values()) == {"corrupt"}
    t.repair()
    assert t.statuses() == dict.fromkeys(range(3), "ok")


def test_a_repair_adopts_no_record_that_was_never_committed(t):
    index = t.manager.read(t.index)[0]
    t.upload({"c": "string"})
    t.manager.delete(t.admin.metadata("t")["info"]["location"].replace("schema-", "spare-"))
    overwrite(t.manager, t.index, index)
    assert t.repair()["actions"] == [] and len(t.statuses()) == 3


def test_after_an_older_index_was_restored_and_built_on_the_current_version_stays(t):
    index = t.manager.read(t.index)[0]
    t.upload({"abandoned": "string"})
    overwrite(t.manager, t.index, index)
    current = t.upload({"kept": "string"})
    t.repair()
    assert t.admin.get("t", None) == current


def test_epl_cannot_declare_what_a_column_contradicts(t):
    with pytest.raises(ConfigurationError, match="the field N cannot be both"):
        QueryEngine(partition_manager=t.manager).open_target("t", {"N": "hash"})


def test_a_version_with_no_copy_left_is_given_up_until_a_backup_brings_it_back(t):
    backup = t.manager.read(t.keys[2])[0]
    t.manager.delete(t.keys[2])
    overwrite(t.manager, t.keys[2].replace("schema-", "spare-"), b"")
    assert t.repair()["lost_versions"] == [2] and list(t.statuses()) == [0, 1]
    assert t.upload(other="INT")["version"] == 3
    t.manager.write(t.keys[2], backup, None)
    assert t.repair()["lost_versions"] == [] and t.statuses() == dict.fromkeys(range(4), "ok")


def test_a_record_whose_file_is_gone_is_restored(t, tmp_path):
    (body,) = (tmp_path / "store/format-1" / f"{t.keys[0]}@record").glob("*.json")
    body.unlink()
    shutil.rmtree(record := tmp_path / "store/format-1" / f"{t.keys[1]}@record")
    record.touch()
    assert t.statuses() == {0: "corrupt", 1: "corrupt", 2: "ok"}
    t.admin.repair("t", False, CatalogState())
    assert set(t.statuses().values()) == {"ok"}


def test_the_records_of_a_newer_release_are_not_repaired(t):
    overwrite(t.manager, t.keys[0], b'{"format": 2}')
    with pytest.raises(DamagedRecordError, match="upgrade eventproc"):
        t.repair()


async def test_the_command_names_its_mistakes(cli, t):
    (cli.home / "wrong.json").write_text('{"colums": []}')
    assert "colums" in await cli.refusal("schemas", "upload", "t", "wrong.json")
    assert "has no schema" in await cli.refusal("schemas", "get-metadata", "other")
    assert "no such version" in await cli.refusal("schemas", "get", "t", "--version=9")
    assert "does not exist" in await cli.refusal("schemas", "list", "--store=file://typo")
    assert not (cli.home / "typo").exists()
    (cli.home / "windows.json").write_text('{"fields": {"é": "string"}}\r\n', "utf-16")
    assert (await cli("schemas", "upload", "t", "windows.json", "--json")).values[0]["version"] == 3
    assert (await cli("schemas", "list")).rows == [["t", "3", "ok", "-", "-"]]
