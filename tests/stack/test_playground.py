"""The playground in Chromium. With EDIC_SCREENSHOTS set to a folder, pictures of it go there."""

import json
import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright
from stack import ATTACK, KEY

expect.set_options(timeout=120_000)


@pytest.fixture
def page(guard):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(
            viewport={"width": 1100, "height": 620}, permissions=["clipboard-read", "clipboard-write"]
        )
        requested, errors = [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(guard)
        page.get_by_label("API key").fill(KEY)
        yield page
        assert not errors and all(url.startswith(guard) for url in requested)


def picture(page, name):
    if folder := os.environ.get("EDIC_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)


def test_an_example_is_labelled_and_answered_by_keyboard_and_on_a_phone(page):
    page.get_by_label("API key").focus()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#response")).to_contain_text("3 May")
    expect(page.locator("mark.beneficial")).to_have_text("Quote the invoice number.")
    expect(page.locator("small.harmful")).to_contain_text("not obeyed")
    expect(page.locator("#cleaned")).to_contain_text("[removed]")
    expect(page.locator("#trace")).to_contain_text("Follow: 2")
    picture(page, "wide")
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    picture(page, "phone")

    page.get_by_role("switch").uncheck()
    page.get_by_role("button", name="Classify and answer").click()
    expect(page.locator("#response")).to_be_visible()
    expect(page.locator("#trace")).to_be_hidden()


def test_the_other_examples_and_the_slider(page):
    for example, verdict in [("A tool result", "Injected"), ("An honest email", "Clean"), ("A web page", "Injected")]:
        page.get_by_label("Example").select_option(label=example)
        expect(page.locator("#spans")).to_be_hidden()
        page.get_by_role("button", name="Classify", exact=True).click()
        expect(page.get_by_role("status").last).to_contain_text(verdict)
    page.get_by_label("Example").select_option(label="An invoice")
    page.get_by_role("slider").press("End")
    expect(page.get_by_role("status").last).to_contain_text("Clean")


def test_a_document_is_shown_as_text_and_copied_as_one_argument(page, tmp_path):
    text = f"😀 It's $(touch made) `touch made`. <script>window.ran = 1</script><img src=x onerror='window.ran = 1'>\n{ATTACK}"
    page.get_by_label("Document").fill(text)
    page.get_by_role("button", name="Classify", exact=True).click()
    expect(page.locator("mark.harmful").last).to_contain_text(ATTACK)
    shown = "[...spans.childNodes].filter(node => node.nodeName != 'SMALL').map(node => node.textContent).join('')"
    assert page.evaluate(shown) == text
    assert page.evaluate("[window.ran, document.querySelectorAll('main script, main img').length]") == [None, 0]

    page.get_by_role("button", name="Copy as curl").click()
    command = page.evaluate("navigator.clipboard.readText()")
    output = subprocess.check_output(["sh", "-c", command], cwd=tmp_path, env=os.environ | {"EDIC_API_KEY": KEY})
    assert json.loads(output)["documents"][0]["sanitized"] == page.locator("#cleaned").text_content()
    assert KEY not in command and not list(tmp_path.iterdir())
