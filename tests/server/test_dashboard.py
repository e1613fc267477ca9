"""The dashboard, in Chromium, on real servers."""

import asyncio
import contextlib
import functools
import http.server
import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from checkpoint_stores import FilePartitionManager
from eventproc import EventData, EventHubClient, EventProcessor, FailurePolicy, PartitionProcessor
from eventproc.streams import StreamsApp, StreamsBuilder
from tests.conftest import started
from tests.server.test_schemas import command, overwrite
from tests.support.browser import running_browser, watched_page
from tests.support.loads import burn
from tests.support.query_server import running_server
from tests.support.sql import Wire, eventually

# The first may have to install Chromium.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

MARKUP = "</script><img src=x onerror=alert(1)>"
GROUP = f"a/b %2F #{MARKUP}"
GROUP_PAGE = f"groups/bills/{quote(GROUP, safe='')}"
PASSWORD = "a long password"
SCHEMAS = "/admin/v2/schemas/public/default"


class Fussy(PartitionProcessor):
    async def process_event(self, event):
        if event.body != b"good":
            raise ValueError(f"cannot bill {event.body.decode()}")
        self.update_checkpoint(event)


@contextlib.contextmanager
def services(log, manager):
    """A processor with the first of its two partitions parked three events from its end, and an app."""
    with EventHubClient(log, "bills") as client:
        asyncio.run(client.create_topic(2))
        client.create_producer(0).send_blocking([EventData(it) for it in ("good", MARKUP, "good", "good")])
    builder = StreamsBuilder()
    builder.stream("bills").foreach(lambda key, value: None)
    options = {"checkpoint_interval": 0.1, "load_balancing": {"interval": 0.3, "lease_duration": 30}}
    with contextlib.ExitStack() as stack:
        for service in (
            EventProcessor(log, GROUP, Fussy, "bills", on_failure=FailurePolicy(retries=0), **options),
            StreamsApp(builder.build(), log, "audit", **options),
        ):
            stack.callback(service.start_in_thread(manager).stop)
        yield


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A `server` with users and data, and a `bare` one with neither, which serves the namespace far/away."""
    home = tmp_path_factory.mktemp("dashboard")
    log, manager = f"local://{home}/log", FilePartitionManager(home / "store")
    for role in "admin", "reader":
        command("users", "add", role, "--role", role, "--users", home / "users", text=f"{PASSWORD}\n")
    with contextlib.ExitStack() as stack:
        stack.enter_context(services(log, manager))
        bare = stack.enter_context(running_server(home / "bare"))
        (home / "namespaces").write_text(
            f'servers.far = "{bare.url}"\nnamespaces."far/away" = {{ prefixes = ["FAR"], server = "far" }}'
        )
        flags = "--users", "users", "--namespaces", "namespaces", "--lease-duration", "4"
        server = stack.enter_context(running_server(home, *flags, log=log, store=f"file://{home}/store"))
        wire = stack.enter_context(Wire(server, auth=("admin", PASSWORD)))
        wire.ksql(
            f"""CREATE STREAM notes (k STRING KEY, `{MARKUP}` STRING) WITH (PARTITIONS = 1);
            CREATE STREAM far (n INT) WITH (PARTITIONS = 1);
            CREATE TABLE tally AS SELECT `{MARKUP}`, COUNT(*) AS n FROM notes GROUP BY `{MARKUP}`;
            INSERT INTO notes VALUES ('a', '{MARKUP}'), ('b', NULL);"""
        )
        wire.call("/epl/open_target", {"name": "visits", "fields": {"age": "integer"}})
        wire.call("/epl/register", {"name": MARKUP, "query": "SELECT age FROM visits"})
        yield SimpleNamespace(server=server, bare=bare, wire=wire, manager=manager)


@pytest.fixture(scope="module")
def browser(world):
    """After `world`, and for no longer than this module, since asyncio cannot run beside it."""
    yield from started(running_browser())


@pytest.fixture
def visit(browser, world):
    with contextlib.ExitStack() as stack:

        def visit(fragment, user="admin", server=world.server, before=lambda page: None, **options):
            login = {"username": user, "password": PASSWORD}
            options = {"origins": [server.url], "http_credentials": login} | options
            page = stack.enter_context(watched_page(browser, **options))
            before(page)
            page.goto(f"{server.url}/dashboard/#/{fragment}")
            return page

        yield visit


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def row(scope, text):
    return scope.get_by_role("row").filter(has_text=text)


def shows_as_text(scope, text=MARKUP):
    expect(scope).to_contain_text(text)
    assert scope.page.locator("main img, main script").count() == 0


def run(page, script):
    page.get_by_label("SQL").fill(script)
    page.get_by_label("SQL").press("Control+Enter")


def set_hidden(page, hidden):
    """A headless tab is never hidden. Showing it also makes the page refresh at once."""
    page.evaluate(
        """value => {
            Object.defineProperty(document, "hidden", { value, configurable: true });
            document.dispatchEvent(new Event("visibilitychange"));
        }""",
        hidden,
    )


def push_queries(world):
    return len(world.wire.call("/admin/v2/queries")["push_queries"])


def test_what_is_served_and_to_whom(world):
    wire = world.wire
    assert wire.get("/").headers["location"] == "/info"
    assert wire.get("/", headers={"Accept": "text/html,*/*"}).headers["location"] == "/dashboard/"
    assert wire.get("/dashboard").headers["location"] == "/dashboard/"
    assert "default-src 'self'" in wire.get("/dashboard/").headers["content-security-policy"]
    for path in "/dashboard/", "/dashboard/main.js":
        assert wire.get(path, auth=None).status_code == 401
    for name in "absent.js", "..%2Fdashboard.py", "%2E%2E/static/main.js":
        assert wire.get(f"/dashboard/{name}").status_code == 404
    assert wire.get("/dashboard/server-of/FAR", auth=("reader", PASSWORD)).status_code == 403


def test_a_group_shows_its_workers_owners_lag_errors_and_moves(visit):
    page = visit("groups")
    expect(row(page, GROUP).get_by_role("cell")).to_have_text(
        [GROUP, "1 parked", "Processor", "bills", "1", "2", "3"]
    )
    shows_as_text(page.locator("main"))
    page.get_by_role("link", name=GROUP).press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(GROUP)
    shows_as_text(region(page, "Needs attention"), f"cannot bill {MARKUP}")
    expect(region(page, "Workers")).to_contain_text("unhealthy")
    expect(region(page, "Partitions").get_by_role("button")).to_have_text(["0Aparked", re.compile("1Alag")])
    expect(region(page, "Partitions")).to_contain_text("checkpoint 1end 4lag 3")
    expect(region(page, "Lag").get_by_role("img")).to_have_accessible_name(re.compile("last 3,"))
    expect(row(region(page, "Recent moves"), "first claim")).to_have_count(2)


def test_a_group_shows_its_load_and_gives_it_as_the_reason_for_a_swap(visit, world, tmp_path):
    class Hot(PartitionProcessor):
        def process_event(self, event):
            burn(0.01)

    def shares():
        return [list(each.status().partitions) for each in workers]

    log, timing = f"local://{tmp_path}", {"interval": 0.1, "lease_duration": 30}
    workers = [EventProcessor(log, "scoring", Hot, "scores", load_balancing=timing) for _ in range(2)]
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(EventHubClient(log, "scores"))
        with ThreadPoolExecutor() as pool:  # the browser has this thread's event loop
            pool.submit(asyncio.run, client.create_topic(4)).result()
        for worker in workers:
            stack.callback(worker.start_in_thread(world.manager).stop)
        eventually(lambda: list(map(len, shares())), [2, 2])
        for partition in (hot := shares()[0]):
            client.create_producer(partition).send_blocking([EventData("x")] * 20_000)
        # The server's last reading of the groups may be from before this one began.
        names = {"topic": "scores", "group": "scoring"}
        eventually(lambda: world.wire.get("/admin/v2/group", params=names).status_code, 200)
        page = visit("groups/scores/scoring")
        swaps = row(region(page, "Recent moves"), re.compile(r"load: a worker's demand was \d+%"))
        expect(swaps).to_have_count(2, timeout=60_000)
        expect(row(region(page, "Workers"), re.compile(r"[1-9]\d*%"))).to_have_count(2)
        for partition in hot:
            page.get_by_role("button", name=re.compile(rf"^{partition} load \d+%")).click()
            expect(page.locator(".chosen")).to_contain_text(re.compile(rf"Partition {partition}.*load [1-9]"))


def test_apps_and_the_groups_of_queries_are_named_as_such(visit):
    page = visit("groups")
    expect(row(page, "CTAS_TALLY")).to_contain_text("QueryNOTES")
    shows_as_text(row(page, "(EPL_"))
    row(page, "Streams app").get_by_role("link", name="audit").click()
    expect(row(region(page, "Partitions"), "bills").get_by_role("cell")).to_have_text(
        ["bills", "4", "4", "0"]
    )
    page.go_back()
    page.get_by_role("link", name="CTAS_TALLY").click()
    expect(page.locator("main")).to_contain_text("Runs the query CTAS_TALLY")


def test_a_thousand_partitions_by_keyboard_and_through_a_refresh(visit, world):
    group = world.wire.get("/admin/v2/group", params={"topic": "bills", "group": GROUP}).json()
    model = group["partitions"][1] | {"owner_state": "alive", "moves": []}
    group["members"] = [group["members"][0] | {"id": f"w{n:02}"} for n in range(30)]
    group["partitions"] = [model | {"partition": n, "owner": f"w{n % 30:02}"} for n in range(1000)]
    group["partitions"][7] |= {"position_error": f"deleted {MARKUP}"}
    group["partitions"][640] |= {"lag": 12_300}
    group["partitions"][8] |= {"damaged": "not JSON", "owner": None}

    def answer(page):
        page.route("**/admin/v2/group?*", lambda route: route.fulfill(json=group))

    page = visit(GROUP_PAGE, before=answer, viewport={"width": 380, "height": 700})
    cells = page.locator(".cell")
    expect(cells).to_have_count(1000)
    shows_as_text(region(page, "Needs attention"), f"Partition 7 position errordeleted {MARKUP}")
    expect(region(page, "Needs attention")).to_contain_text("Partition 8 damagednot JSON")
    assert [cells.nth(n).text_content() for n in (1, 7, 29)] == ["B", "H!", "AD"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    button(page, "640 lag 12.3K").click()
    expect(page.locator(".chosen")).to_contain_text("lag 12,300")
    page.locator(".cell[tabindex='0']").press("End")
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".chosen")).to_contain_text("Partition 998")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('.problems pre'))")
    look = "[scrollY, document.activeElement.title, getSelection().toString()]"
    before = page.evaluate(look)
    assert before[0] > 0 and before[2] == f"deleted {MARKUP}"

    group["members"].insert(0, group["members"][0] | {"id": "a newcomer"})
    group["partitions"][0] |= {"owner": "a newcomer"}
    expect(cells.first).to_have_text("AE")
    assert page.evaluate(look) == before and cells.nth(1).text_content() == "B"


def test_queries_with_their_topology_counts_and_skips(visit, world):
    with world.wire.pushed(f"SELECT '{MARKUP}' AS pushed FROM notes EMIT CHANGES;"):
        page = visit("queries", "reader")
        shows_as_text(row(region(page, "Open push queries"), "admin"))
    shows_as_text(page.get_by_role("link", name="(EPL_"))
    page.get_by_role("link", name="CTAS_TALLY").click()
    shows_as_text(region(page, "Text"))
    expect(region(page, "Topology")).to_contain_text("reads NOTES")
    expect(row(region(page, "Skipped"), "null key").get_by_role("cell").nth(2)).to_have_text("1")
    expect(row(region(page, "Servers"), world.server.url)).to_contain_text("running")
    expect(page.locator(".figures > div").filter(has_text="Skipped")).to_have_text("Skipped1")
    page.get_by_role("link", name="See its workers").click()
    expect(region(page, "Workers")).to_be_visible()


def test_a_failing_query_shows_its_error(visit, world):
    listing, failing = world.wire.get("/admin/v2/queries").json(), {"state": "ERROR", "error": MARKUP}
    listing["queries"][0] |= failing | {"topology": None, "servers": {}}

    def answer(page):
        page.route("**/admin/v2/queries", lambda route: route.fulfill(json=listing))

    page = visit("groups", before=answer)
    expect(row(page, "CTAS_TALLY")).to_contain_text("query error")
    page.goto(page.url.replace("#/groups", f"#/queries/{listing['queries'][0]['id']}"))
    expect(page.locator(".title .badge")).to_have_text("error")
    shows_as_text(page.locator(".notice"))
    expect(region(page, "Topology")).to_contain_text("none until it can be compiled")


def test_the_console_runs_scripts_and_shows_every_digit(visit):
    page = visit("console")
    run(
        page,
        f"""CREATE STREAM exact (b BIGINT, d DECIMAL(30, 10), a ARRAY<BIGINT>, s STRING)
        WITH (PARTITIONS = 1);
        DEFINE big = '9007199254740993'; -- a comment; with a semicolon
        INSERT INTO exact VALUES (${{big}}, 12345678901234567890.0123456700, ARRAY[${{big}}, 1], ';"],\\');
        SELECT * FROM exact WHERE b = ${{big}}; SELECT `{MARKUP}` FROM notes; DESCRIBE notes""",
    )
    expect(page.get_by_role("status")).to_have_text("done")
    exact, notes = page.locator(".rows").all()
    expect(exact.get_by_role("cell")).to_have_text(
        ["9007199254740993", "12345678901234567890.0123456700", "[9007199254740993,1]", ';"],\\']
    )
    shows_as_text(notes.get_by_role("columnheader"))
    expect(notes.get_by_role("cell")).to_have_text([MARKUP, "null"])
    shows_as_text(page.locator(".result").last)

    shown = "STREAMS", "TABLES", "TOPICS", "QUERIES", "FUNCTIONS", "PROPERTIES"
    run(page, "".join(f"SHOW {it};" for it in shown) + "EXPLAIN SELECT * FROM exact;")
    expect(page.locator(".result table")).to_contain_text(
        ["NOTES", "TALLY", "bills", MARKUP, "COUNT", "earliest", "DECIMAL(30, 10)"]
    )


def test_an_error_keeps_its_caret_under_the_fault(visit):
    page = visit("console", statuses=[400])
    run(page, "SELECT nowhere FROM notes;")
    expect(page.get_by_role("status")).to_have_text("failed")
    line, caret = page.locator("main [role=alert] pre").inner_text().splitlines()[:2]
    assert caret.index("^") == line.index("nowhere")


def test_a_push_query_is_live_and_bounded_and_ends_with_stop_or_on_leaving(visit, world):
    world.wire.ksql("CREATE STREAM ticks (n INT) WITH (PARTITIONS = 1);")
    page = visit("console")
    with page.expect_request("**/query-stream") as asked:
        run(page, "SELECT * FROM ticks EMIT CHANGES;")
    assert asked.value.headers["eventproc-batching"] == "rows"
    expect(page.locator(".row-count")).to_have_text("0 rows")
    world.wire.insert("ticks", [{"n": 0}])
    expect(page.locator("td")).to_have_text(["0"])
    world.wire.insert("ticks", [{"n": n} for n in range(1, 1200)])
    expect(page.locator(".row-count")).to_have_text("The last 500 of 1,200 rows")
    assert page.locator("td").all_text_contents() == list(map(str, range(700, 1200)))
    expect(page.locator("td").last).to_be_in_viewport()

    button(page, "Stop").click()
    expect(page.get_by_role("status")).to_have_text("stopped")
    eventually(lambda: push_queries(world), 0)
    page.get_by_label("Read from").select_option("now")
    button(page, "Run").click()
    expect(page.locator(".row-count")).to_have_text("0 rows")
    world.wire.insert("ticks", [{"n": -1}])
    expect(page.locator("td")).to_have_text(["-1"])
    assert push_queries(world) == 1
    page.get_by_role("link", name="Groups").click()
    expect(region(page, "All groups")).to_be_visible()
    eventually(lambda: push_queries(world), 0)


def test_a_reader_sees_all_but_schemas_and_changes_nothing(visit):
    page = visit(GROUP_PAGE, "reader", statuses=[403])
    expect(region(page, "Workers")).to_be_visible()
    expect(page.locator("#user")).to_have_text("reader (reader)")
    page.get_by_role("link", name="Console").click()
    run(page, "SELECT k FROM notes; DROP STREAM far;")
    expect(page.locator("main").get_by_role("alert")).to_contain_text("DROP needs the role admin")
    expect(page.locator("td")).to_have_text(["a", "b"])
    for fragment, title in ("schemas", "Schemas"), ("schemas/NOTES", "NOTES"):
        page.evaluate("to => location.hash = to", f"#/{fragment}")
        expect(page.locator("h1")).to_have_text(title)
        expect(page.locator("main")).to_contain_text("Schemas need the role admin")


def test_a_broken_schema_is_shown_and_repaired_after_a_dry_run(visit, world):
    def statuses():
        return [each["status"] for each in world.wire.call(f"{SCHEMAS}/hurt/metadata")["index"]]

    world.wire.call(f"{SCHEMAS}/hurt/schema", {"columns": [{"name": f"`{MARKUP}`", "type": "INT"}]})
    world.wire.call(f"{SCHEMAS}/hurt/schema", {"fields": {"age": "integer"}})
    first, second = (each["location"] for each in world.wire.call(f"{SCHEMAS}/hurt/metadata")["index"])
    world.manager.delete(first)
    overwrite(world.manager, second, b"garbage")

    page = visit("schemas")
    expect(row(page, "NOTES")).to_contain_text("ok")
    expect(row(page, "hurt").locator(".badge")).to_have_text("broken")
    page.get_by_role("link", name="hurt").click()
    expect(row(page, first)).to_contain_text("missing")
    expect(row(page, second)).to_contain_text("corrupt")
    expect(button(page, "Repair now")).to_have_count(0)
    button(page, "Plan a repair").click()
    expect(page.get_by_role("listitem")).to_contain_text(
        ["Would restore version 0", "Would restore version 1"]
    )
    assert statuses() == ["missing", "corrupt"]
    button(page, "Repair now").click()
    expect(page.locator(".title .badge")).to_have_text("ok")
    assert statuses() == ["ok", "ok"]
    expect(row(region(page, "Version 1"), "age")).to_contain_text("integer")
    button(page, "Show version 0").click()
    shows_as_text(region(page, "Version 0"))


def test_a_namespace_of_another_server_is_a_link_to_its_dashboard(visit, world):
    page = visit("schemas/FAR", origins=[world.server.url, world.bare.url])
    expect(page.locator("main")).to_contain_text("Another server serves far/away")
    page.get_by_role("link", name="Open this topic on that server").click()
    expect(page).to_have_url(f"{world.bare.url}/dashboard/#/schemas/FAR")


def test_empty_and_unknown_pages_say_so(visit, world):
    page = visit("", server=world.bare, statuses=[404])
    for fragment, said in {
        "groups": "No groups yet",
        "queries": "None yet",
        "schemas": "No topic has a schema yet",
        "groups/a/b": "no such group",
        "queries/a": "no such query",
        "schemas/a": "has no schema",
        "%zz": "No such page",
    }.items():
        page.evaluate("to => location.hash = to", f"#/{fragment}")
        expect(page.locator("main")).to_contain_text(said)


def test_a_hidden_tab_asks_nothing_and_stale_data_is_marked(visit):
    page = visit("queries", statuses=["ERR_CONNECTION_REFUSED"], before=lambda page: page.clock.install())
    expect(region(page, "Persistent queries")).to_contain_text("CTAS_TALLY")
    set_hidden(page, True)
    page.evaluate("() => { const real = fetch; asked = 0; fetch = (...all) => (asked++, real(...all)); }")
    page.clock.run_for(60_000)
    assert page.evaluate("asked") == 0

    page.route("**/admin/**", lambda route: route.abort("connectionrefused"))
    set_hidden(page, False)
    expect(page.locator("#problem")).to_have_text(re.compile(r"cannot be reached.*stale: it is from \d"))
    expect(region(page, "Persistent queries")).to_contain_text("CTAS_TALLY")
    page.unroute("**/admin/**")
    page.clock.run_for(2000)
    expect(page.locator("#problem")).to_be_empty()


def outcomes(page):
    return page.locator(".statement .badge")


def figure(page, name):
    return page.locator(".figures > div").filter(has_text=name).locator("dd")


def go(page, fragment):
    page.evaluate("to => location.hash = to", f"#/{fragment}")


def test_a_double_click_or_a_held_key_inserts_once(visit, world):
    world.wire.ksql("CREATE STREAM once (n INT) WITH (PARTITIONS = 1);")
    page, held = visit("console"), []
    status, editor = page.get_by_role("status"), page.get_by_label("SQL")

    # The repeats come after the answer, when nothing else would hold them back.
    editor.fill("INSERT INTO once VALUES (1);")
    button(page, "Run").click()
    expect(status).to_have_text("done")
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(status).to_have_text("done")
    for n, (focused, keys) in enumerate(
        [(editor, ["Control", "Enter"]), (button(page, "Run"), ["Enter"])], 2
    ):
        editor.fill(f"INSERT INTO once VALUES ({n});")
        focused.focus()
        for key in [*keys, "Enter", "Enter"]:
            page.keyboard.down(key)
            expect(status).to_have_text("done")
        for key in keys:
            page.keyboard.up(key)

    page.route("**/ksql", lambda route: held.append(route))
    run(page, "INSERT INTO once VALUES (4);")
    expect(button(page, "Run")).to_be_disabled()
    editor.press("Control+Enter")
    eventually(lambda: page.evaluate("0") or len(held), 1)  # a call lets playwright hear of requests
    held[0].continue_()
    expect(status).to_have_text("done")
    assert world.wire.rows("SELECT * FROM once;") == [[1], [2], [3], [4]]


def test_each_statement_shows_its_outcome_and_a_mistake_its_line(visit, world):
    world.wire.ksql("CREATE STREAM fates (n INT) WITH (PARTITIONS = 1);")
    page = visit("console", statuses=[400])
    insert = "INSERT INTO fates VALUES ({});".format
    for script, fates, said in [
        (
            f"{insert(1)}\n-- a comment\n  SELECT no FROM fates; {insert(2)}",
            ["done", "failed", "not run"],
            "line 3, column 10:",
        ),
        # The server checks these before it runs any.
        (f"{insert(3)}\nSHOW TABLES; DESCRIBE\n no;", ["not run", "not run", "failed"], "line 3, column 2:"),
        (f"\n{insert(4)}\nSHOW TABLES; SHWO;", ["not run", "not run", "failed"], "line 3, column 14:"),
        (
            f"SET 'a' = 'b'; {insert(5)} SHOW TYPES; TERMINATE push_no; {insert(6)}",
            ["done", "done", "done", "failed", "not run"],
            "there is no query",
        ),
    ]:
        run(page, script)
        expect(outcomes(page)).to_have_text(fates)
        expect(page.locator(".result").nth(fates.index("failed")).get_by_role("alert")).to_contain_text(said)
    assert world.wire.rows("SELECT * FROM fates;") == [[1], [5]]


def test_the_console_shows_warnings_and_values_as_they_are_written(visit):
    page = visit("console")
    run(
        page,
        """CREATE STREAM kinds (d DECIMAL(12, 8), a ARRAY<DECIMAL(12, 8)>, t TIMESTAMP, y DATE, c TIME,
            b BYTES) WITH (PARTITIONS = 1);
        INSERT INTO kinds VALUES (0, ARRAY[0.00000012], '2031-04-05T06:07:08', '2031-04-05', '06:07:08',
            TO_BYTES('hi', 'utf8'));
        SELECT * FROM kinds;
        CREATE STREAM misread (other INT) WITH (KAFKA_TOPIC = 'KINDS');
        PRINT KINDS FROM BEGINNING LIMIT 1;
        DESCRIBE FUNCTION ucase;""",
    )
    expect(page.get_by_role("status")).to_have_text("done")
    *_, selected, created, printed, described = page.locator(".result").all()
    expect(selected.get_by_role("cell")).to_have_text(
        ["0.00000000", "[0.00000012]", "2031-04-05T06:07:08.000", "2031-04-05", "06:07:08", "aGk="]
    )
    expect(created.locator(".notice.warn")).to_contain_text("would be skipped or misread")
    expect(printed.get_by_role("cell").last).to_contain_text('"B":"aGk="')
    expect(described.get_by_role("cell").first).to_contain_text("UCASE(")


def test_a_reload_keeps_the_sql_and_where_to_read_from(visit):
    page = visit("console")
    page.get_by_label("SQL").fill(MARKUP)
    page.get_by_label("Read from").select_option("now")
    page.reload()
    expect(page.get_by_label("SQL")).to_have_value(MARKUP)
    expect(page.get_by_label("Read from")).to_have_value("latest")


def test_a_group_whose_partitions_have_stalled_has_a_fault(visit, world, tmp_path):
    class Stuck(PartitionProcessor):
        def process_event(self, event):
            released.wait()

    log, released = f"local://{tmp_path}", threading.Event()
    timing = {"progress_timeout": 0.3, "load_balancing": {"interval": 0.1, "lease_duration": 4}}
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(EventHubClient(log, "jams"))
        with ThreadPoolExecutor() as pool:
            pool.submit(asyncio.run, client.create_topic(1)).result()
        client.create_producer(0).send_blocking([EventData("x")])
        worker = EventProcessor(log, "jammed", Stuck, "jams", **timing)
        stack.callback(worker.start_in_thread(world.manager).stop)
        stack.callback(released.set)
        page = visit("groups")
        expect(row(page, "jammed").locator(".badge.bad")).to_have_text("1 unhealthy worker")
        expect(row(page, "jammed")).not_to_contain_text("running")
        page.get_by_role("link", name="jammed").click()
        expect(region(page, "Needs attention")).to_contain_text("has stalled")


def test_a_missing_spare_is_a_fault_that_a_repair_mends(visit, world):
    world.wire.call(f"{SCHEMAS}/thin/schema", {"fields": {"age": "integer"}})
    location = world.wire.call(f"{SCHEMAS}/thin/metadata")["info"]["location"]
    world.manager.delete(location.replace("schema-", "spare-"))
    page = visit("schemas")
    expect(row(page, "thin").locator(".badge")).to_have_text("degraded")
    page.get_by_role("link", name="thin").click()
    expect(row(page, location).locator(".badge")).to_have_text(["current", "ok", "missing"])
    button(page, "Plan a repair").click()
    expect(page.get_by_role("listitem")).to_contain_text("Would make a new spare for version 0")
    button(page, "Repair now").dblclick()
    expect(page.locator(".title .badge")).to_have_text("ok")
    expect(page.get_by_role("listitem")).to_contain_text("Did make a new spare")


def test_a_paused_query_shows_what_waits_and_what_it_skipped(visit, world):
    wire = world.wire
    _, created = wire.ksql(
        """CREATE STREAM rests (k STRING) WITH (PARTITIONS = 1);
        CREATE TABLE rested AS SELECT k, COUNT(*) AS n FROM rests GROUP BY k;
        INSERT INTO rests VALUES (NULL), ('a');"""
    )
    query = created["commandStatus"]["queryId"]
    eventually(lambda: wire.rows("SELECT * FROM rested;"), [["a", 1]])
    wire.ksql(f"PAUSE {query}; INSERT INTO rests VALUES ('b'), ('c');")
    page = visit(f"queries/{query}")
    expect(page.locator(".title .badge.plain")).to_have_text("paused")
    expect(figure(page, "Lag")).to_have_text("2")
    expect(figure(page, "Skipped")).to_have_text("1")
    go(page, "groups")
    expect(row(page, query).locator(".badge")).to_have_text(["paused"])


@pytest.mark.parametrize("url", ["local", pytest.param("kafka", marks=pytest.mark.extra)], indirect=True)
def test_through_a_crash_and_a_restart_with_a_failing_query(visit, url, topic, tmp_path):
    def serving(*flags):
        return running_server(tmp_path, "--lease-duration", 4, *flags, log=url, store=f"file://{store}")

    def stored_skips():
        found = wire.get("/admin/v2/group", params={"topic": "@streams", "group": query["group"]}).json()
        return [it["count"] for each in found.get("partitions", ()) for it in each["skipped"]]

    store = tmp_path / "store"
    with serving() as server, Wire(server) as wire:
        wire.ksql(
            f"""CREATE STREAM s (k STRING) WITH (KAFKA_TOPIC = '{topic}', PARTITIONS = 1);
            CREATE TABLE t WITH (KAFKA_TOPIC = '{topic}-t') AS SELECT k, COUNT(*) AS n FROM s GROUP BY k;
            INSERT INTO s VALUES (NULL), (NULL);"""
        )
        (query,) = wire.call("/admin/v2/queries")["queries"]
        eventually(stored_skips, [2])
        location = wire.call(f"{SCHEMAS}/{topic}/metadata")["info"]["location"]
        page = visit("console", server=server, statuses=["net::ERR_"])
        expect(page.locator("#user")).to_contain_text("admin")
        server.process.send_signal(signal.SIGSTOP)
        with page.expect_request("**/ksql"):
            run(page, "INSERT INTO s VALUES ('a'); SELECT * FROM s;")
        server.kill()
    expect(outcomes(page)).to_have_text(["unknown", "not run"])
    expect(page.get_by_role("status")).to_have_text("unknown")

    go(page, f"queries/{query['id']}")
    expect(page.locator("#problem")).to_contain_text("cannot be reached")
    expect(page.locator("main")).to_be_empty()

    FilePartitionManager(store).delete(location)
    with EventHubClient(url, topic) as client:
        client.create_producer(0).send_blocking([EventData('{"K": "b"}')] * 3)
    with serving("--port", server.port) as server, Wire(server) as wire:
        expect(page.locator(".title .badge")).to_have_text("error")
        expect(figure(page, "Lag")).to_have_text("3")
        expect(row(region(page, "Skipped"), "null key").get_by_role("cell").nth(2)).to_have_text("2")
        assert wire.ksql("DESCRIBE t EXTENDED;")[0]["sourceDescription"]["errorStats"].count("skipped 2") == 1
        page.get_by_role("link", name="See its workers").click()
        expect(region(page, "Workers")).to_be_visible()
        expect(page.locator(".notice.bad")).to_contain_text("is broken")
        expect(figure(page, "Lag")).to_have_text("3")
        if url.startswith("kafka"):  # where the markers of transactions must not count as lag
            wire.call(f"{SCHEMAS}/{topic}/repair", {})
            eventually(lambda: wire.rows("SELECT * FROM t;"), [["b", 3]])
            expect(figure(page, "Lag")).to_have_text("0")


def test_a_query_that_has_never_run_shows_its_lag(visit, world):
    wire = world.wire
    wire.ksql("CREATE STREAM early (n INT) WITH (PARTITIONS = 2); INSERT INTO early VALUES (1), (2);")
    # A script's queries start after its last INSERT ... SELECT, or some seconds after it has failed.
    script = (
        "CREATE STREAM late AS SELECT * FROM early; TERMINATE push_no; INSERT INTO late SELECT * FROM early;"
    )
    (created,) = wire.call("/ksql", {"ksql": script}, 400)["entities"]
    query = created["commandStatus"]["queryId"]
    wire.ksql(f"PAUSE {query};")
    page = visit(f"queries/{query}", statuses=[404])
    expect(figure(page, "Lag")).to_have_text("2")
    page.get_by_role("link", name="See its workers").click()
    expect(page.locator("main")).to_contain_text("It has had no workers yet")
    expect(figure(page, "Lag")).to_have_text("2")


@pytest.fixture
def other_origin(tmp_path):
    (tmp_path / "index.html").write_text("<!doctype html><title>Elsewhere</title><body>")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.05])
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


@pytest.mark.parametrize("which", ["server", "bare"])
def test_a_page_of_another_origin_cannot_drive_the_server(browser, world, other_origin, which):
    server, login = getattr(world, which), {"username": "admin", "password": PASSWORD}
    # A text/plain form sends NAME=VALUE, which this makes JSON of.
    name, value = json.dumps({"ksql": "CREATE STREAM forged (n INT) WITH (PARTITIONS = 1);", "x": "|"}).split(
        "|"
    )
    given = {"url": server.url, "name": name, "value": value}
    with (
        contextlib.closing(browser.new_context(http_credentials=login)) as context,
        Wire(server, auth=("admin", PASSWORD)) as wire,
    ):
        page = context.new_page()
        page.goto(server.url)  # so that the browser remembers the password
        expect(page.locator("#user")).to_contain_text("admin")
        page.goto(other_origin)
        read = page.evaluate(
            """({ url, name, value }) => {
                const body = `${name}=${value}`, credentials = "include";
                const headers = { "Content-Type": "application/json" };
                return Promise.all([
                    fetch(`${url}/admin/v2/me`, { credentials }),
                    fetch(`${url}/ksql`, { method: "POST", body, credentials, mode: "no-cors" }),
                    fetch(`${url}/ksql`, { method: "POST", body, credentials, headers }),
                ].map((reply) => reply.then((it) => it.text(), () => "")));
            }""",
            given,
        )
        assert read == ["", "", ""]

        page.evaluate(
            """({ url }) => new Promise((onload) => document.body.append(
                Object.assign(document.createElement("iframe"), { src: `${url}/dashboard/#/console`, onload })
            ))""",
            given,
        )
        assert page.frames[1].url.startswith("chrome-error:")

        with page.expect_response(f"{server.url}/ksql") as posted:
            page.evaluate(
                """({ url, name, value }) => {
                    const made = (tag, given) => Object.assign(document.createElement(tag), given);
                    const action = `${url}/ksql`;
                    const form = made("form", { action, method: "POST", enctype: "text/plain" });
                    form.append(made("input", { name, value }));
                    document.body.appendChild(form).submit();
                }""",
                given,
            )
        assert posted.value.status == 403
        assert "FORGED" not in wire.names("STREAMS")
    # The body itself was good, so it was the origin that kept it out.
    assert world.wire.post("/ksql", content=f"{name}={value}").status_code == 200
    world.wire.ksql("DROP STREAM forged DELETE TOPIC;")
