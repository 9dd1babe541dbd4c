"""The page to label from, in Chromium, by keyboard alone."""

import csv
import os
import shutil

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait
from support import stripes

import fastssl

DRIVER, BROWSER = shutil.which("chromedriver"), shutil.which("chromium") or shutil.which("google-chrome")
FILES = ["<img src=x onerror=document.title=1>", "=SUM(A1)", 'a,"b"', "'=quoted", " 猫 {{ 7 }}", "<!--<script>", "a\nb"]
SCRIPT, FORMULA = "</script><script>document.title=1</script>", '=HYPERLINK("x")'
pytestmark = pytest.mark.skipif(not (DRIVER and BROWSER), reason="needs Chromium and chromedriver")


@pytest.fixture
def browser(tmp_path):
    options = webdriver.ChromeOptions()
    options.binary_location = BROWSER
    for flag in ("--headless", "--window-size=1200,800", "--disable-background-networking"):
        options.add_argument(flag)
    if os.geteuid() == 0:  # Chromium does not start as root with its sandbox
        options.add_argument("--no-sandbox")
    options.add_experimental_option("prefs", {"download.default_directory": str(tmp_path / "downloads")})
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


def test_labeling_by_keyboard_with_hostile_names(run, browser, tmp_path):
    def press(*keys):
        ActionChains(browser).send_keys(*keys).perform()

    def labels():
        return [caption.get_attribute("textContent") for caption in browser.find_elements("tag name", "figcaption")]

    photos, sheet = tmp_path / "photos", tmp_path / "labels.csv"
    photos.mkdir()
    for number, name in enumerate(["first", *FILES]):
        stripes(number % 3, np.random.default_rng(number)).save(photos / f"{name}.png")
    sheet.write_text(f'path,label,note\nfirst.png,{SCRIPT},"kept, as it is"\n')
    chosen, page = fastssl.label(photos, sheet, len(FILES), weights=run)
    browser.get(page.as_uri())

    press("1", Keys.ENTER, FORMULA, Keys.ENTER, "2", "0", Keys.ENTER, "null", Keys.ENTER)
    assert "no label" in browser.find_element("id", "message").text
    press(Keys.BACKSPACE * 4, "__proto__", Keys.ENTER, "1", "1")
    assert labels() == [SCRIPT, FORMULA, FORMULA, "none of these", "__proto__", SCRIPT, SCRIPT]
    browser.refresh()
    press(Keys.BACKSPACE, Keys.BACKSPACE, "3", Keys.LEFT * 4, Keys.DELETE, Keys.SPACE)
    expected = [SCRIPT, FORMULA, "–", "none of these", "__proto__", "__proto__", "–"]
    assert labels() == expected and browser.find_element("id", "large").size["width"] > 1000
    press(Keys.SPACE)
    assert not browser.find_element("id", "large").is_displayed()

    ActionChains(browser).key_down(Keys.CONTROL).send_keys("s").key_up(Keys.CONTROL).perform()
    WebDriverWait(browser, 60).until(lambda _: (tmp_path / "downloads/labels.csv").exists())
    assert browser.title == "Label labels.csv" and browser.get_log("browser") == []
    with (tmp_path / "downloads/labels.csv").replace(sheet).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    assert rows[1] == ["first.png", SCRIPT, "kept, as it is"] and not any(
        cell[:1] == "=" for row in rows for cell in row
    )
    fastssl.train("quick", photos, tmp_path / "run", labels=sheet, weights=run)
    data = fastssl.load(tmp_path / "run").own_data()
    read = {path: [*data.classes, None][label] for path, label in zip(data.paths(), data.labels)}
    assert [read[row["path"]] for row in chosen] == [name if name in data.classes else None for name in expected]
    assert set(data.classes) == {SCRIPT, FORMULA, "__proto__"}
