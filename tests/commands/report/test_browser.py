"""The pages in headless Chromium, opened as files."""

import shutil
from contextlib import contextmanager

import pytest
import torch
from support import MEMORY_BOUND, peak_memory
from support.report_pages import AWKWARD_NAMES, layers, pair
from support.run_folders import loop

from ckpttool.ops.report import report

pytestmark = pytest.mark.slow
QUIET = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
]  # fmt: skip


@pytest.fixture(scope="module")
def browser():
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if executable is None:
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=QUIET)


@contextmanager
def opened(browser, path, **options):
    """Fails if the page asks for anything but itself, or if the browser complains of it."""
    tab, requests, complaints = browser.new_page(offline=True, **options), [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: complaints.append(message.text))
    tab.on("pageerror", complaints.append)
    tab.goto(path.as_uri())
    yield tab
    tab.close()
    assert (requests, complaints) == ([path.as_uri()], [])


def names(tab):
    return tab.locator(".table").last.locator("tbody td:first-child").all_text_contents()


def test_a_table_of_20000_tensors_sorts_filters_and_pages(browser, tmp_path):
    a = layers(40, [f"experts.{index}.weight" for index in range(500)])
    growth = {name: index * 7919 % 20_000 + 1 for index, name in enumerate(a)}  # A shuffle.
    b = {name: tensor * (1 + growth[name] / 1000) for name, tensor in a.items()} | {"added.bias": torch.ones(3)}
    out, by_growth = tmp_path / "page.html", sorted(a, key=growth.get)
    assert peak_memory("report", *pair(tmp_path, a, b), "-o", out) < MEMORY_BOUND
    with opened(browser, out) as tab:
        table = tab.locator(".table")
        assert table.locator("output").inner_text() == "1-50 of 20,001"
        assert tab.evaluate("document.querySelectorAll('*').length") < 5000

        table.locator("th", has_text="rel L2").click()
        assert names(tab) == by_growth[:-51:-1]
        table.locator("th", has_text="rel L2").click()
        assert names(tab) == by_growth[:50]
        table.locator(".next").click()
        assert names(tab) == by_growth[50:100]

        table.locator("input").fill("LAYERS*.499. changed")
        assert names(tab) == [name for name in by_growth if ".499." in name]
        table.locator("th", has_text="tensor").click()
        assert names(tab) == [f"layers.{layer}.experts.499.weight" for layer in range(40)]
        table.locator("select").select_option("added")
        assert table.locator("output").inner_text() == "nothing matches"
        table.locator("input").fill("")
        assert names(tab) == ["added.bias"]

        tab.locator(".heat td[title^='layers.7.']").click()
        assert table.locator("output").inner_text() == "1-50 of 500"
        assert names(tab) == [f"layers.7.experts.{index}.weight" for index in range(50)]
        table.locator(".ungroup").click()
        assert table.locator("output").inner_text() == "1-50 of 20,001"


@pytest.mark.parametrize("scripts", [True, False])
def test_names_stay_text(browser, tmp_path, scripts):
    sides = ({name: torch.ones(2) * scale for name in AWKWARD_NAMES} for scale in (1, 2))
    made = report(*pair(tmp_path, *sides), destination=tmp_path / "page.html")
    # Without the page's own policy, so that it is the escaping that is tested.
    with opened(browser, made.path, java_script_enabled=scripts, bypass_csp=True) as tab:
        assert sorted(names(tab)) == sorted(AWKWARD_NAMES)
        assert set(tab.locator("figcaption b").all_text_contents()) < set(AWKWARD_NAMES)
        assert tab.evaluate("[window.ran, document.images.length]") == [None, 0]


def test_a_run_is_drawn_in_light_and_dark_and_fits_a_narrow_window(browser, tmp_path):
    made = report(loop(tmp_path / "run", [0.9, 0.4, 0.6]), destination=tmp_path / "page.html", drift=True)
    colours = []
    for scheme in ("light", "dark"):
        with opened(browser, made.path, color_scheme=scheme, viewport={"width": 420, "height": 800}) as tab:
            assert tab.screenshot(path=tmp_path / f"{scheme}.png", full_page=True)
            assert tab.evaluate("document.documentElement.scrollWidth") == 420
            assert tab.locator(".mark-best use").is_visible()
            colours.append(tab.locator("svg text").first.evaluate("text => getComputedStyle(text).fill"))
    assert len({*colours, "rgb(0, 0, 0)"}) == 3
