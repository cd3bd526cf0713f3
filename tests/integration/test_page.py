"""The web page and /docs, in Chromium and Firefox."""

import json
import shutil
import subprocess

import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect, sync_playwright

import opserve_kernels as kernels
from tests.servers import Server, wait_until

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    """Watched directly, as Playwright does not report Firefox's download of a blob."""
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request, downloads):
    with sync_playwright() as playwright:
        if request.param == "chromium":
            channel, program = None, shutil.which("chromium")
        else:  # this channel drives a stock Firefox, through WebDriver BiDi
            channel, program = "moz-firefox", shutil.which("firefox-esr") or shutil.which("firefox")
        engine = playwright[request.param]
        yield engine.launch(channel=channel, executable_path=program, downloads_path=downloads)


@pytest.fixture
def page(browser):
    """Fails on a script error, a policy violation, or a request to another host."""
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on(
        "console", lambda message: "Content Security" in message.text and problems.append(message)
    )
    page.on(
        "request",
        lambda r: "//127.0.0.1" in r.url or r.url.startswith("data:") or problems.append(r),
    )
    yield page
    page.close()
    assert not problems


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_the_grid_by_pointer_and_keyboard(server, page):
    assert "default-src 'none'" in page.goto(server.url).headers["content-security-policy"]
    expect(page.locator("#input-grid .pad")).to_have_count(17)
    button(page, "VALID drops an edge").click()
    expect(page.locator("#input-grid .unread")).to_have_count(15)
    page.locator("#output-grid rect").first.hover()
    expect(page.locator("#reading")).to_have_text(
        "Output (0, 0) reads rows 0 to 2 and columns 0 to 2."
    )
    page.locator("#output-grid").press("ArrowRight")
    expect(page.locator("#reading")).to_contain_text("columns 2 to 4")
    page.get_by_label("Input shape").fill("1x100000x100000x4")
    expect(page.locator("#facts")).to_contain_text("1 × 49999 × 49999 × 16")
    expect(page.locator("#input-grid .tap")).to_have_count(9)
    assert page.locator("#input-grid rect").count() < 500


def test_errors_stand_at_their_field_and_the_address_holds_the_state(server, page):
    page.goto(server.url)
    page.get_by_label("Strides").fill("2, 0")
    page.reload()
    expect(page.locator("label:has([name=strides]) + .error")).to_contain_text("at least 1")
    expect(page.get_by_label("Strides")).to_have_attribute("aria-invalid", "true")


def test_copied_code_runs(server, page):
    def copied(name):
        button(page, name).click()
        page.locator("#code .bar > button").click()
        return page.evaluate("window.copied")

    page.goto(server.url)
    page.evaluate("() => { navigator.clipboard.writeText = async (t) => { window.copied = t; }; }")
    exec(copied("Client"), defined := {})
    assert defined["y"].shape == (1, 4, 4, 16)
    assert json.loads(subprocess.check_output(["sh", "-c", copied("curl")]))["pads"] == [[0, 1]] * 2


def test_the_sample_on_a_phone(server, page, downloads):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{server.url}/#tfrecord")
    button(page, "Try the sample").click()
    expect(page.locator("#records img").first).to_have_js_property("naturalWidth", 48)
    button(page, "Next").click()
    expect(page.locator("#records")).to_contain_text(str(2**60 + 7))
    assert (
        json.loads(page.locator("#spec pre").inner_text())["features"]["tags"]["type"] == "ragged"
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    button(page, "Download Parquet").click()

    def saved():
        return [file for file in downloads.iterdir() if file.suffix in ("", ".parquet")]

    wait_until(lambda: any(file.stat().st_size for file in saved()))
    (file,) = saved()
    assert pq.read_table(file).num_rows == 120
    file.unlink()


def test_a_damaged_file_with_markup_in_it(server, page, tmp_path):
    kernels.write_tfrecord(
        path := tmp_path / "a", kernels.encode_examples([{"features": {MARKUP: MARKUP}}] * 3)
    )
    path.write_bytes(path.read_bytes()[:-2])
    page.goto(f"{server.url}/#tfrecord")
    page.locator("#file").set_input_files(path)
    expect(page.locator("#problem")).to_contain_text("record 2, at byte")
    page.locator("#salvage").click()
    expect(page.locator("#records dd")).to_have_text([f'"{MARKUP}"'] * 2)
    expect(page.locator("#report img")).to_have_count(0)


def test_it_asks_for_the_key(page):
    with Server(api_key="right") as server:
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_visible()
        expect(page.get_by_text("That key was not accepted.")).to_have_count(0)
        for key, shown in [("wrong", "That key was not accepted."), ("right", "1 × 4 × 4 × 16")]:
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_text(shown)).to_be_visible()
        page.reload()
        expect(page.get_by_text(shown)).to_be_visible()


@pytest.mark.parametrize("operation", ["conv", "pipeline", "inspect_tfrecord", "v2_infer"])
def test_trying_an_example_in_the_docs(server, page, operation):
    page.goto(f"{server.url}/docs")
    block = page.locator(f".opblock[id$='-{operation}']")
    block.locator(".opblock-summary-control").click()
    block.get_by_role("button", name="Execute").click()
    expect(block.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")
