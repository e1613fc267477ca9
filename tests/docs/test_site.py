"""The site that `make docs` builds."""

import re
import sys

import pytest

from docs.build_site import HtmlPage, broken_links, build
from tests import ROOT
from tests.conftest import started
from tests.docs.pages import PAGES, page_id
from tests.support.browser import running_browser, watched_page
from tests.support.servers import free_ports, serving

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    build(site)
    return site


@pytest.fixture(scope="module")
def documented(site):
    return {name for page in site.glob("docs/reference/*.html") for name in HtmlPage(page).ids}


@pytest.fixture
def browser():
    yield from started(running_browser())


def test_every_page_is_in_the_menu(site):
    menu = (site / "index.html").read_text().partition("<article")[0]
    paths = [page_id(page).replace("README.md", "index.md").replace(".md", ".html") for page in PAGES]
    assert [path for path in paths if f'{path}"' not in menu] == []


def test_every_public_name_is_in_the_reference(documented):
    names = []
    for line in (ROOT / "tests/release/public_api.txt").read_text().splitlines():
        name = line.partition("(")[0]
        if not name.startswith(" "):
            owner = name
        names.append(owner if name == owner else f"{owner}.{name.strip()}")
    assert len(names) > 400 and [name for name in names if name not in documented] == []


@pytest.mark.parametrize(
    "member",
    ["ProcessorOptions.retry", "StreamsOptions.commit_interval", "Transaction.send", "TaskStatus.lag"],
)
def test_the_reference_has_what_public_calls_take_and_return(documented, member):
    assert any(name.endswith(f".{member}") for name in documented)


def test_signatures_show_defaults_and_not_the_checks_of_options(site):
    text = re.sub(r"<[^>]+>", "", (site / "docs/reference/processor.html").read_text())
    assert "enabled: bool = True" in text and "retry: RetryOptions | None" in text and "Annotated" not in text


def test_search_finds_a_method_and_nothing_comes_from_another_host(site, browser):
    (port,) = free_ports(1)
    origin = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "http.server", "--bind=127.0.0.1", f"--directory={site}", str(port)]
    with serving(command, port, b"GET / HTTP/1.0\r\n\r\n"), watched_page(browser, [origin]) as page:
        page.goto(f"{origin}/index.html")
        page.get_by_role("button", name="Search").first.click()
        page.get_by_role("combobox").fill("flush_checkpoint_blocking")
        page.locator('a[href*="#eventproc.PartitionProcessor.flush_checkpoint_blocking"]').click()
        page.wait_for_url("**/docs/reference/processor.html*")


def test_a_broken_link_fails_the_build(tmp_path):
    (tmp_path / "samples").mkdir()
    (tmp_path / "samples/README.md").write_text("# Samples\n\n[Gone](gone.py)\n")
    (tmp_path / "README.md").write_text("# Front\n\n[Samples](samples/README.md#samples)\n")
    with pytest.raises(SystemExit, match=r"no such file: gone\.py"):
        build(tmp_path / "site", root=tmp_path)
    assert not (tmp_path / "site").exists()


def test_a_missing_anchor_and_a_file_from_another_host_count_as_broken(tmp_path):
    (tmp_path / "a.html").write_text(
        '<a id="here" href="#here"><a href="a.html#gone"><a href="https://a.invalid"><img src="//b.invalid">'
    )
    assert list(broken_links(tmp_path)) == [
        "a.html: no such anchor: a.html#gone",
        "a.html: loads //b.invalid from another host",
    ]
