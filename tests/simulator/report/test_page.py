"""`--html`, in real headless Chromium."""

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from sim.report.drawing import thinned
from tests.support.fbgemm_log import Uvm, counts, logged
from tests.support.traces import zipf_ids

NAMES = ["</script><b>", "[red]", "=1+1", 'a"b', "$x^$"]
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser(program):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=OFFLINE)


@pytest.fixture
def shown(browser, cli, tmp_path):
    """Runs a command and opens its page, which must log nothing and ask for nothing."""
    page, file, events = browser.new_page(), tmp_path / "page.html", []
    for kind in ("console", "pageerror", "request"):
        page.on(kind, lambda event: events.append(getattr(event, "url", event)))

    def run(*arguments):
        cli(*arguments, "--html", file)
        page.goto(file.as_uri())
        assert events == [file.as_uri()]
        return page

    yield run
    page.close()


@pytest.mark.exhaustive(every=5)
@pytest.mark.parametrize(
    ("arguments", "titles"),
    [
        (
            "replay --step-time 1ms --dim 4 --device sata",
            ["Prefetch duration", "Bandwidth", "Memory", "Predicted against", "by table"],
        ),
        (
            "simulate --policy lru,belady --cache 500,2000 --prefetch none,lookahead:1 --ranks 2",
            ["Misses against lru", "Step time", "by rank", "by table"],
        ),
        ("mrc", ["miss curve", "largest tables"]),
        (
            "tune --efficiency 0.9 --step-time 0.25ms --job-steps 5000",
            ["Speed kept", "sizes that were tried", "least HBM", "whole job"],
        ),
        ("inspect", ["by table", "Skew"]),
    ],
)
def test_each_page_draws_its_charts_and_keeps_names_as_text(
    shown, cli, tmp_path, arguments, titles
):
    trace = tmp_path / "<i>.parquet"
    pd.DataFrame(zipf_ids(0, 10_000, [9000, 4000, 700, 50, 3]), columns=NAMES).to_parquet(trace)
    command, *flags = arguments.split()
    page = shown(command, trace, "--columns", "*", "--batch-size", 200, *flags)
    assert page.inner_text("h1") in " ".join(cli.out.split("\n\n")[0].split())
    assert not page.inner_text("h1").startswith(("Forecast", "The trace is too short"))
    captions = " ".join(page.locator("figcaption").all_inner_texts())
    assert [title for title in titles if title not in captions] == []
    for chart in page.locator("figure svg").all():
        assert chart.bounding_box()["height"] > 200 and chart.locator("path[clip-path]").count() > 2
    assert page.locator("script, b, i").count() == 0
    text = page.inner_text("body")
    assert all(name in text for name in [*NAMES, "<i>.parquet", f"ssdcache {command} '"])


def test_a_ranking_has_its_ceiling_and_any_schemes_timeline_on_a_click(shown, tmp_path):
    np.save(tmp_path / "ids.npy", zipf_ids(0, 6000, [20_000]))
    own = tmp_path / "<b>$x^$.py"
    own.write_text("class Own: depth = 2\ndef create(): return Own()\n")
    flags = "--batch-size", 100, "--cache", 900, "--step-time", "0.1ms", "--prefetch", own
    page = shown("compare", tmp_path / "ids.npy", *flags)
    speeds, _, baseline, _ = page.locator("figure").all()
    ceiling = page.locator("table").first.locator("tr").last.locator("td").nth(2).inner_text()
    assert f"ceiling: {ceiling}" in speeds.text_content() and own.name in speeds.text_content()
    assert all(word in baseline.text_content() for word in ("baseline", "Its reads take", "writes"))
    folded = page.locator("details", has_text=own.name)
    assert not folded.locator("svg").is_visible()
    folded.locator("summary").click()
    assert folded.locator("svg").is_visible() and page.locator("script, b").count() == 0


def test_a_diagnosis_draws_its_windows_and_keeps_names_as_text(shown, cli, tmp_path):
    names = [*NAMES, "x] The event y used 3 bytes", "_under"]
    caches = [(Uvm(tables=[name], prefetch_ms=9.0, wait_ms=4.0), counts()) for name in names]
    log = tmp_path / "<i>.log"
    log.write_text("\n".join(logged(*caches) + logged((Uvm(tables=NAMES), counts()))))
    np.save(tmp_path / "ids.npy", zipf_ids(0, 6000, [20_000]))
    page = shown("diagnose", log, "--trace", tmp_path / "ids.npy", "--batch-size", 100)
    assert page.inner_text("h1") == "The job waits for reads from host memory."
    captions = " ".join(page.locator("figcaption").all_inner_texts())
    assert all(title in captions for title in ("Hit rate", "misses", "Times", "predicted counts"))
    legend = page.locator("figure").first.text_content()
    assert all(name in page.inner_text("table >> nth=3") for name in names) and "$x^$" in legend
    assert page.locator("script, b, i").count() == 0


def test_a_long_run_stays_small(shown, tmp_path):
    np.save(tmp_path / "long.npy", zipf_ids(0, 400_000, [10**6]))
    assert "100,000 steps" in shown(
        "simulate", tmp_path / "long.npy", "--batch-size", 4
    ).inner_text("body")
    assert (tmp_path / "page.html").stat().st_size < 10**6


def test_thinning_keeps_spikes():
    values = np.random.default_rng(0).random(100_000)
    values[[7, 54_321, 99_999]] = 50, -9, 70
    steps, kept = thinned(np.arange(100_000), values)
    assert len(steps) <= 1000 and {(7, 50), (54_321, -9), (99_999, 70)} <= set(
        zip(steps, kept, strict=True)
    )
