import csv
import os
import shutil

import pytest
import tomli_w
from conftest import TINY
from markdown_it import MarkdownIt
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

import pocketlm

HOSTILE = '=1+1 | <img src=x onerror="document.title=1"></script> [a](b) *c* ' + "long" * 30


@pytest.fixture(scope="module")
def record(corpus, tmp_path_factory):
    root = tmp_path_factory.mktemp("record")
    arms = {"base": {}, HOSTILE: {"learning_rate": 1e-5}}
    result = pocketlm.compare(corpus, root / "rates", arms=arms, steps=30, seeds=3, set=TINY)
    texts = dict.fromkeys(("title", "question", "topics", "caveats"), HOSTILE)
    notes = f"**Bold** {HOSTILE} [x](javascript:alert(1)) ![y](y.png)"
    (root / "rates" / "experiment.toml").write_text(
        tomli_w.dumps(texts | {"notes": notes, "superseded_by": "next"})
    )
    (root / "next").mkdir()
    (root / "next" / "experiment.toml").write_text(
        'title = "An idea"\ntopics = ["depth"]\nrelated = ["gone"]'
    )
    assert pocketlm.report(root) == {
        "index": str(root / "report" / "index.html"),
        "experiments": 2,
        "runs": 6,
    }
    return root, result


def test_tables_hold_the_figures_and_text_stays_text(record):
    root, result = record
    with (root / "report" / "arms.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["arm"] for row in rows] == ["base", f"'{HOSTILE}"]
    assert [float(row["mean"]) for row in rows] == pytest.approx(
        [arm["mean"] for arm in result["arms"]], rel=1e-5
    )
    page = MarkdownIt("commonmark").enable("table").render((root / "report/experiments/rates.md").read_text())
    assert page.count("<td>") == 2 * page.count("<th>") > 0
    assert not any(tag in page for tag in ("<img", "<a ", "<em>"))


def test_a_report_replaces_only_its_own_files(record, tmp_path):
    root = shutil.copytree(record[0], tmp_path / "copy")
    pages = root / "report" / "experiments"
    (pages / "mine.html").write_text("mine")
    shutil.rmtree(root / "rates")
    pocketlm.report(root)
    assert sorted(path.name for path in pages.iterdir()) == ["mine.html", "next.html", "next.md"]
    (root / "next").rename(root / "mine")
    with pytest.raises(pocketlm.PocketError, match=r"mine\.html is not from an earlier report"):
        pocketlm.report(root)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("status = 'done'", "experiment.toml: setting status"),
        ("headline = ['x']", "choose from the arms"),
        ("=", "TOML"),
    ],
)
def test_a_bad_header_is_named(record, tmp_path, header, message):
    (shutil.copytree(record[0] / "rates", tmp_path / "copy") / "experiment.toml").write_text(header)
    with pytest.raises(pocketlm.PocketError, match=message):
        pocketlm.report(tmp_path)


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in ("headless", "disable-gpu", "disable-quic", "disable-component-update", "no-first-run"):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # it refuses to start as root otherwise
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started


@pytest.mark.parametrize("width", [1280, 360])
def test_in_a_browser(record, browser, width):
    def shown(selector):
        return [
            found.text for found in browser.find_elements(By.CSS_SELECTOR, selector) if found.is_displayed()
        ]

    def is_sound():
        fits = browser.execute_script("return document.documentElement.scrollWidth") <= width
        return fits and not browser.find_elements(By.CSS_SELECTOR, "img, [src], link, [href^=javascript]")

    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get((record[0] / "report" / "index.html").as_uri())
    assert shown("article h2") == [HOSTILE, "An idea"] and is_sound()
    Select(browser.find_element(By.ID, "status")).select_by_value("planned")
    assert shown("article h2") == ["An idea"]
    browser.find_element(By.ID, "words").send_keys("LONG")
    assert (shown("article h2"), shown("#count")) == ([], ["0"])
    Select(browser.find_element(By.ID, "status")).select_by_index(0)
    Select(browser.find_element(By.ID, "topic")).select_by_index(1)
    browser.find_element(By.LINK_TEXT, HOSTILE).click()
    assert browser.title == HOSTILE and is_sound()
    assert shown("figure h3") == ["Learning curves", "Quality against speed"]
    assert f"{record[1]['arms'][0]['mean']:.4f}" in shown(".big")
    assert shown("#notes strong") == ["Bold"]
    browser.find_element(By.LINK_TEXT, "An idea").click()
    assert "gone (not in this report)" in shown("main")[0]
    assert not browser.get_log("browser")
