"""The pages in a real browser, wide and narrow."""

import shutil

import pytest

import heatproof as hp
from heatproof.hardening.compare import harden_and_audit

RECORDS = {
    "audit": lambda images, labels: hp.audit(hp.load(), images[:4], labels[:4], steps=2, sweep=[2 / 255]),
    "harden": lambda *_: harden_and_audit(hp.load(), "example", limit=20, epochs=1, audit_steps=1).record,
    "leak": lambda images, _: hp.leak(hp.load(), images[:50], epochs=1, seeds=1, serve=["coarse:4"]),
}


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", RECORDS)
def test_a_page_opens_with_its_verdict_fits_the_window_and_needs_no_network(browser, example, kind):
    record = RECORDS[kind](*example)
    address = hp.write_run(record, "run").resolve().as_uri()
    for width in (1280, 360):
        page = browser.new_page(viewport={"width": width, "height": 800})
        requests = []
        page.on("request", lambda request, seen=requests: seen.append(request.url))
        page.goto(address)
        assert page.inner_text("#verdict h1") == record.to_dict()["verdict"]["headline"]
        assert page.locator("#verdict").bounding_box()["y"] < 800
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("document.images.length > 8 && [...document.images].every(image => image.naturalWidth)")
        assert [url for url in requests if not url.startswith("data:")] == [address]
        if kind == "audit":
            assert page.locator("#failed-checks").bounding_box()["y"] < page.locator("#verdict").bounding_box()["y"]
