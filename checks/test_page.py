"""The chat page, in headless Chromium. `CHROMIUM` names the browser if it is not on the path."""

import base64
import json
import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from support.harness import serving
from support.recordings import RATE, TINY, write_wav
from support.samples import AGENT_THINKING, GIF, PLAIN_TEXT
from support.tiny_models import write_scripted

HTML = '<img src=x onerror="window.ran = 1"><script>window.ran = 1</script>'
MARKDOWN = [
    "# Title\n\nSome **bold**, *slanted*, `a<b>` and snake_case_name.\n\n",
    "1. one\n2. two\n   - inner\n\n> quoted\n\n",
    "```html\n<b>code</b>\n```\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n",
    "[safe](https://example.test/) [unsafe](javascript:alert(1)) ![x](https://example.test/x.png)\n\n",
    HTML,
]
PATIENCE_MILLISECONDS = 180_000
expect.set_options(timeout=PATIENCE_MILLISECONDS)


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert path, "install Chromium, or name it in CHROMIUM"
    flags = [
        "--disable-gpu",
        "--use-fake-device-for-media-stream",
        "--use-fake-ui-for-media-stream",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def visit(browser):
    """Opens a server's page, which must throw no error and load nothing from elsewhere."""
    context, faults = browser.new_context(), []
    context.set_default_timeout(PATIENCE_MILLISECONDS)

    def open_page(server):
        page = context.new_page()
        own = (server.url, f"blob:{server.url}", "data:")
        page.on("pageerror", faults.append)
        page.on(
            "request", lambda request: request.url.startswith(own) or faults.append(request.url)
        )
        page.goto(server.url)
        return page

    yield open_page
    context.close()
    assert faults == []


def say(page, text):
    """By keyboard alone. Returns the reply."""
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")
    return page.get_by_role("article", name="Reply").last


def test_a_reply_streams_and_stop_ends_the_work(visit, smol):
    page = visit(smol)

    def never_end(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"ignore_eos": True}))

    page.route("**/chat/completions", never_end)
    for stop in (
        lambda: page.keyboard.press("Escape"),
        page.get_by_role("button", name="Stop").click,
    ):
        reply = say(page, "Tell a long story.")
        answer = reply.locator(".answer")
        expect(answer).not_to_be_empty()
        expect(answer).not_to_have_text(answer.text_content())
        expect(page.get_by_role("figure").filter(has_text="Queue")).to_contain_text("1 running")
        stop()
        expect(reply.locator("footer")).to_have_text("Stopped")
        expect(answer).not_to_be_empty()
        smol.wait_until_idle()


def test_markdown_is_rendered_and_html_is_only_shown(visit, tmp_path):
    with serving(write_scripted(tmp_path, MARKDOWN)) as server:
        page = visit(server)
        reply = say(page, HTML)
        expect(reply).to_have_attribute("aria-busy", "false")
    rendered = {
        "h3": "Title",
        "strong": "bold",
        "em": "slanted",
        "p code": "a<b>",
        "ol > li ul": "inner",
        "blockquote": "quoted",
        "pre": "<b>code</b>",
        "td": ["1", "2"],
        "a": ["safe", "x"],
    }
    for selector, text in rendered.items():
        expect(reply.locator(selector)).to_have_text(text)
    expect(reply).to_contain_text(HTML)
    expect(page.get_by_role("article", name="You")).to_have_text(HTML)
    expect(page.locator("#log :is(img, script, b)")).to_have_count(0)
    assert page.evaluate("window.ran") is None


def test_thinking_is_folded(visit, agent):
    reply = say(visit(agent), "Weather?")
    expect(reply).to_have_attribute("aria-busy", "false")
    expect(reply.get_by_text(AGENT_THINKING)).to_be_hidden()
    reply.get_by_text("Thinking").press("Enter")
    expect(reply.get_by_text(AGENT_THINKING)).to_be_visible()


def test_settings_and_history_are_sent_and_a_refusal_is_shown(visit, plain):
    page = visit(plain)
    expect(say(page, "One")).to_contain_text("tokens/s")
    page.get_by_label("Max tokens").fill("2")
    page.get_by_label("Message").focus()
    with page.expect_request("**/chat/completions") as sent:
        expect(say(page, "Two").locator(".answer")).to_have_text("The quick")
    assert sent.value.post_data_json["messages"][1]["content"] == PLAIN_TEXT

    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.get_by_label("Top-p").fill("7")
    page.get_by_label("Message").focus()
    expect(say(page, "Three")).to_contain_text("top_p")
    expect(page.get_by_label("Message")).to_have_value("Three")


def test_an_image_is_attached_if_the_model_takes_them(visit, sighted):
    page = visit(sighted)
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach images").click()
    chooser.value.set_files([{"name": "a.gif", "mimeType": "image/gif", "buffer": GIF}] * 2)
    expect(page.get_by_label("Remove image")).to_have_count(2)
    page.get_by_label("Remove image").first.click()
    with page.expect_response("**/chat/completions") as answer:
        say(page, "What is this?")
    image, text = answer.value.request.post_data_json["messages"][0]["content"]
    assert base64.b64decode(image["image_url"]["url"].split(",")[1]) == GIF
    assert (text["text"], answer.value.status) == ("What is this?", 200)
    expect(page.get_by_alt_text("Attached image")).to_have_js_property("naturalWidth", 1)


def test_audio_is_uploaded_or_recorded_if_the_model_transcribes(visit, tmp_path):
    with serving(TINY) as server:
        page = visit(server)
        replies = page.get_by_role("article", name="Reply")
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Upload audio").click()
        chooser.value.set_files(write_wav(tmp_path / "silence.wav", np.zeros(RATE)))
        expect(replies.first).to_contain_text("(no speech)")

        page.get_by_role("button", name="Record").click()
        expect(page.get_by_role("button", name="Stop recording")).to_be_visible()
        # The length of the recording, which is the fake microphone's beeps.
        page.wait_for_timeout(1000)
        page.get_by_role("button", name="Stop recording").click()
        expect(replies.nth(1)).to_have_attribute("aria-busy", "false")
        assert "Transcribed in" in replies.nth(1).text_content()
        expect(page.get_by_label("Message")).to_be_hidden()


def test_the_page_asks_for_a_key(visit, plain_folder):
    with serving(plain_folder, "--api-key", "sesame") as server:
        page = visit(server)
        for key, advice in [("wrong", "this tab only"), ("sesame", "refused")]:
            expect(page.get_by_role("dialog")).to_contain_text(advice)
            page.keyboard.insert_text(key)
            page.keyboard.press("Enter")
        expect(say(page, "Hi")).to_contain_text(PLAIN_TEXT)
        expect(page.get_by_role("figure").filter(has_text="Memory")).to_contain_text("planned")


def test_a_narrow_dark_screen(visit, plain):
    page = visit(plain)
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.set_viewport_size({"width": 360, "height": 640})
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)
    expect(say(page, "long" * 100)).to_contain_text(PLAIN_TEXT)
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_role("button", name="Details").click()
    expect(page.get_by_label("Temperature")).to_be_in_viewport()


def test_a_move_to_the_cpu_is_shown(visit, tmp_path, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "none.json"))
    with serving(write_scripted(tmp_path, "Hello"), device="auto") as server:
        expect(visit(server).locator("#fallbacks")).to_contain_text("using the CPU, because")
