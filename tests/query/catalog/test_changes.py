"""Long histories of fields, which are stored as changes.

The fixture is what `python -m tests.query.catalog.test_changes FILE` left. It must never be remade.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from msgspec.structs import replace

from checkpoint_stores import FilePartitionManager, InMemoryPartitionManager
from eventproc import DamagedRecordError
from eventproc.cli.commands.doctor.catalog import check
from eventproc.query import QueryEngine
from eventproc.query.catalog import catalog, schemas, targets
from eventproc.query.catalog.catalog import Catalog
from eventproc.query.catalog.relations import ColumnDef
from eventproc.query.catalog.repair import Repair
from eventproc.query.catalog.schemas import Schemas
from eventproc.query.catalog.store import CatalogStore
from eventproc.query.catalog.targets import Target
from eventproc.query.sql.parser import parse_type
from eventproc.server.engine.command_log import CatalogState
from eventproc.server.engine.schema_admin import SchemaAdmin, Upload
from tests import FIXTURES

ROOT = "catalog/topics/topic-t/"
PINS = "groups/app/"


@pytest.fixture
def manager():
    return InMemoryPartitionManager()


def target(manager, pins=None):
    return Target(Catalog(manager), "t", None, pins)


def grown(manager, count=40, pins=None):
    opened = target(manager, pins)
    for n in range(count):
        opened.learn({f"id{n}": "integer"})
    return opened


def with_column(manager, name):
    columns = (ColumnDef(name, parse_type("INT"), False),)
    return Schemas(CatalogStore(manager), "t").change(lambda known: replace(known, columns=columns))


def repair(manager):
    return SchemaAdmin(CatalogStore(manager)).repair("t", False, CatalogState())


def rows(engine, name):
    return [row for _, row in engine.fetch(name)]


def traffic(count, pins, declares):
    """The bytes written and the bytes read."""
    manager, totals = InMemoryPartitionManager(), [0, 0]
    write, read = manager.write, manager.read

    def counted_write(key, data, version):
        totals[0] += len(data)
        return write(key, data, version)

    def counted_read(key):
        totals[1] += len(found[0]) if (found := read(key)) else 0
        return found

    manager.write, manager.read = counted_write, counted_read
    opened = target(manager, pins)
    for n in range(count):
        opened.declare({f"id{n}": "integer"}) if declares else opened.survey([{f"id{n}": n}])
    assert list(target(manager, pins).fields) == [f"id{n}" for n in range(count)]
    return totals


@pytest.mark.parametrize(("pins", "declares"), [(None, False), (PINS, False), (PINS, True)])
def test_twice_the_names_cost_twice_the_bytes(pins, declares):
    for few, many in zip(traffic(150, pins, declares), traffic(300, pins, declares), strict=True):
        assert many < 2.2 * few


def test_a_field_past_the_limit_is_still_read_and_keeps_its_type(manager, monkeypatch):
    monkeypatch.setattr(targets, "MAX_SAMPLED", 40)
    engine = QueryEngine(partition_manager=manager)
    engine.open_target("t")
    engine.register("all", "SELECT * FROM t")
    engine.register("one", "SELECT id45 FROM t")
    for event in (events := [{f"id{n}": n} for n in range(50)]):
        engine.send("t", [event])
    assert rows(engine, "all") == events and rows(engine, "one") == [{"id45": 45}]
    assert list(target(manager).fields) == [*(f"id{n}" for n in range(40)), "id45"]


@pytest.mark.parametrize("pins", [None, PINS])
def test_racing_workers_agree_while_the_index_closes_and_after(tmp_path, pins):
    grown(FilePartitionManager(tmp_path), 29, pins)

    def learn(number):
        opened = target(FilePartitionManager(tmp_path), pins)
        for n in range(4):
            opened.learn({f"shared{n}": ("integer", "string")[number % 2], f"own{number}_{n}": "float"})
        return tuple(opened.fields[f"shared{n}"] for n in range(4))

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(learn, range(4)))) == 1
    assert len(target(FilePartitionManager(tmp_path), pins).fields) == 29 + 4 + 16


def test_an_app_keeps_its_types_when_another_declares_one(manager):
    grown(manager, pins=PINS)
    target(manager).declare({"id38": "string"})
    assert target(manager).fields["id38"].type == "string"
    assert target(manager, PINS).fields["id38"].type == "integer"


def test_a_long_history_of_whole_versions_goes_on(manager, monkeypatch):
    with monkeypatch.context() as patch:
        for module in catalog, schemas:
            patch.setattr(module, "WHOLE_VERSIONS", 1000)
        grown(manager, 40, PINS)
    assert {json.loads(manager.read(key)[0])["format"] for key in manager.list("")} == {1}
    grown(manager, 42, PINS)
    assert len(target(manager).fields) == len(target(manager, PINS).fields) == 42
    # By which a former release refuses them, where it would miss the changes.
    assert [json.loads(manager.read(key)[0])["format"] for key in (f"{ROOT}index", f"{PINS}types-t")] == [
        2,
        2,
    ]
    assert repair(manager)["actions"] == []


def test_every_version_can_be_shown(manager):
    grown(manager)
    admin, state = SchemaAdmin(CatalogStore(manager)), CatalogState()
    upload = Upload(fields={"id3": "string"})
    assert admin.upload("t", upload, state) == admin.upload("t", upload, state) == admin.get("t", None)
    assert (admin.get("t", 40)["fields"], admin.get("t", 40)["origin"]) == ({"id3": "string"}, "uploaded")
    assert [len(admin.get("t", n)["inferred_fields"]) for n in range(40)] == list(range(1, 41))
    assert [(it["version"], it["status"]) for it in admin.metadata("t")["index"]] == [
        (n, "ok") for n in range(41)
    ]
    assert [(it["version"], it["status"]) for it in admin.listing(state)] == [(40, "ok")]


@pytest.mark.parametrize("name", ["change-35", "change-39", "index"])
@pytest.mark.parametrize("fault", ["missing", "altered"])
def test_a_broken_record_is_named_and_repaired(manager, name, fault):
    fields = grown(manager).fields
    data, version = manager.read(key := ROOT + name)
    if fault == "missing":
        manager.delete(key)
    else:
        manager.write(key, data.replace(b"integer", b"string").replace(b'"t"', b'"u"'), version)
    with pytest.raises(DamagedRecordError, match=key):
        target(manager)
    assert key in str(next(check(CatalogStore(manager), None)))
    assert len(repair(manager)["actions"]) == 1
    assert target(manager).fields == fields and repair(manager)["actions"] == []
    assert len(manager.list(f"{ROOT}former-{name}")) == (fault == "altered")


def test_the_spare_of_a_change_is_shown(manager):
    grown(manager)
    manager.delete(f"{ROOT}change-35-spare")
    entries = SchemaAdmin(CatalogStore(manager)).metadata("t")["index"]
    assert [it["spare"] for it in entries] == ["ok"] * 35 + ["missing"] + ["ok"] * 4


def test_lost_columns_are_not_replaced_by_older_ones_and_can_come_back(manager):
    opened = grown(manager)
    older, newer = with_column(manager, "OLD"), with_column(manager, "NEW")
    opened.learn({"later": "string"})
    stored = Schemas(CatalogStore(manager), "t")
    later = stored.current()
    assert stored.all()[later.checksum].columns == newer.columns
    backup, _ = manager.read(key := f"{ROOT}change-41")
    manager.delete(key)
    manager.delete(f"{key}-spare")
    assert repair(manager)["lost_versions"] == [41] and repair(manager)["actions"] == []
    for known in stored.all(), Repair(stored).checksums:
        assert older.checksum in known and later.checksum not in known
    assert len(target(manager).fields) == 41
    manager.write(key, backup, None)
    assert repair(manager)["lost_versions"] == []
    assert stored.current() == later


def test_the_number_of_a_lost_change_is_not_used_again(manager):
    opened = grown(manager)
    for key, version in manager.list(f"{ROOT}change-39").items():
        manager.write(key, b"garbage", version)
    assert repair(manager)["lost_versions"] == [39]
    opened.learn({"later": "string"})
    assert Schemas(CatalogStore(manager), "t").current().version == 40


def test_format_2_opens(manager):
    for key, record in json.loads((FIXTURES / "format-2/catalog.json").read_text()).items():
        manager.write(key, json.dumps(record).encode(), None)
    wanted = {f"id{n}": "integer" for n in range(4)}
    assert {name: it.type for name, it in target(manager, PINS).fields.items()} == wanted
    assert {name: it.type for name, it in target(manager).fields.items()} == wanted | {"id3": "string"}
    assert [it.name for it in Schemas(CatalogStore(manager), "t").current().columns] == ["N"]
    assert repair(manager)["actions"] == []


if __name__ == "__main__":
    catalog.WHOLE_VERSIONS = schemas.WHOLE_VERSIONS = 2  # keeps it small
    grown(store := InMemoryPartitionManager(), 4, PINS)
    with_column(store, "N")
    target(store).declare({"id3": "string"})
    records = {key: json.loads(store.read(key)[0]) for key in sorted(store.list(""))}
    Path(sys.argv[1]).write_text(json.dumps(records, indent=1) + "\n")
