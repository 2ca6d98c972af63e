"""The chat page, in headless Chromium. `CHROMIUM` names the browser if it is not on the path."""

import base64
import io
import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from page_driver import (
    CHAT_URL,
    HELD_STREAM,
    act_on,
    ask,
    attach,
    box,
    button,
    listed,
    never_end,
    questions,
    replies,
    say,
    turns_of,
    write,
)
from support.harness import KILN, SMOL, running, serving, serving_several, wait_until
from support.recordings import RATE, TINY, write_wav
from support.samples import AGENT_THINKING, CHAT, GIF, PLAIN_TEXT
from support.tiny_models import write_scripted

HTML = '<img src=x onerror="window.ran = 1"><script>window.ran = 1</script>'
CODE = 'def f():\n\treturn "<b>"'
MARKDOWN = [
    "# Title\n\nSome *slanted **bold** words*, `a<b>` and snake_case_name.\n\n",
    "C:\\Users\\_me\\*.txt\n\n    indented\n\n1. one\n2. two\n   - inner\n\n> quoted\n\n",
    f"```python\n{CODE}\n```\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n",
    "\\[\n\\frac{1}{x}\n\\]\n\n[safe](https://example.test/a_(b)) https://example.test/bare\n",
    "[unsafe](javascript:alert(1)) ![x](https://example.test/x.png)\n\n",
    HTML,
]
STORED = json.loads(Path(__file__).with_name("page_store_v1.json").read_text())
WRITE_STORE = """([version, stores]) => new Promise((resolve) => {
  const request = indexedDB.open("kiln", version);
  request.onupgradeneeded = () => Object.entries(stores).forEach(([name, records]) => {
    const store = request.result.createObjectStore(name, { keyPath: "id" });
    records.forEach((record) => store.put(record));
  });
  request.onsuccess = () => resolve(request.result.close());
})"""
WATCH_MICROPHONE = """() => {
  const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
  window.tracks = [];
  navigator.mediaDevices.getUserMedia = async (wanted) => {
    const stream = await open(wanted);
    tracks.push(...stream.getTracks());
    return stream;
  };
}"""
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
    context, faults = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []
    context.set_default_timeout(PATIENCE_MILLISECONDS)

    def open_page(server, path="/"):
        page = context.new_page()
        own = (server.url, f"blob:{server.url}", "data:")
        page.on("pageerror", faults.append)
        page.on(
            "request", lambda request: request.url.startswith(own) or faults.append(request.url)
        )
        page.goto(server.url + path)
        return page

    yield open_page
    context.close()
    assert faults == []


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """Two models, each of which says its own name."""
    names = ["first", "second"]
    return [str(write_scripted(tmp_path_factory.mktemp(name, False), [name])) for name in names]


@pytest.fixture(scope="module")
def cramped(plain_folder):
    """Its context holds three short turns."""
    with serving(plain_folder, "--max-model-len", "256", "--threads", "1") as server:
        yield server


def figure(page, title):
    return page.get_by_role("figure").filter(has_text=title)


def clipboard(page):
    expect(page.locator(".copied").first).to_be_attached()
    return page.evaluate("navigator.clipboard.readText()")


def test_a_reply_streams_and_stop_ends_the_work(visit, smol):
    page = visit(smol)
    never_end(page)
    for stop in (lambda: page.keyboard.press("Escape"), button(page, "Stop").click):
        reply = say(page, "Tell a long story.")
        answer = reply.locator(".answer")
        expect(answer).not_to_be_empty()
        expect(answer).not_to_have_text(answer.text_content())
        expect(figure(page, "Queue")).to_contain_text("1 running")
        stop()
        expect(reply.locator("footer")).to_contain_text("Stopped")
        expect(answer).not_to_be_empty()
        smol.wait_until_idle()


def test_markdown_is_rendered_and_copied_and_html_is_only_shown(visit, tmp_path):
    with serving(write_scripted(tmp_path, MARKDOWN)) as server:
        page = visit(server)
        reply = say(page, HTML)
        expect(reply).to_contain_text(HTML)
        expect(reply.locator("pre .keyword")).to_have_text(["def", "return"])
        assert "/page/" not in server.log()
    rendered = {
        "h3": "Title",
        "em": "slanted bold words",
        "em strong": "bold",
        "p code": "a<b>",
        "ol > li ul": "inner",
        "blockquote": "quoted",
        "pre": ["indented", CODE],
        "td": ["1", "2"],
        "math mfrac > *": ["1", "x"],
        "a": ["safe", "https://example.test/bare", "x"],
    }
    for selector, text in rendered.items():
        expect(reply.locator(selector)).to_have_text(text)
    # In one call, as the view may scroll between two.
    boxes = "parts => parts.map(part => part.getBoundingClientRect().toJSON())"
    above, below = reply.locator("mfrac > *").evaluate_all(boxes)
    assert above["bottom"] <= below["top"]
    expect(reply).to_contain_text("C:\\Users\\_me\\*.txt")
    expect(reply.locator("a").first).to_have_attribute("href", "https://example.test/a_(b)")
    expect(questions(page)).to_have_text(HTML)
    expect(page.locator("#log :is(img, script, b)")).to_have_count(0)
    assert page.evaluate("window.ran") is None

    button(reply, "Copy code").last.click()
    assert clipboard(page) == CODE
    button(reply, "Copy").click()
    expect(reply.locator("footer .copied")).to_be_attached()
    assert clipboard(page) == "".join(MARKDOWN)


def test_thinking_is_folded(visit, agent):
    reply = say(visit(agent), "Weather?")
    expect(reply).to_have_attribute("aria-busy", "false")
    expect(reply.get_by_text(AGENT_THINKING)).to_be_hidden()
    reply.get_by_text("Thinking").press("Enter")
    expect(reply.get_by_text(AGENT_THINKING)).to_be_visible()


def test_a_conversation_outlasts_a_reload_and_is_shared_with_other_tabs(visit, plain):
    page = visit(plain)
    ask(page, "One")
    page.get_by_label("Max tokens").fill("2")
    attach(page, ("notes.txt", "text/plain", "é\r\nf".encode("utf-16")))
    expect(button(page, "Remove notes.txt")).to_be_visible()
    box(page).fill("Tw")
    other = visit(plain, "/#" + page.url.split("#")[1])
    expect(box(other)).to_have_value("Tw")
    page.reload()
    expect(box(page)).to_have_value("Tw")
    expect(replies(page)).to_contain_text(PLAIN_TEXT)
    sent = ask(page, "o")
    assert sent == [("user", "One"), ("assistant", PLAIN_TEXT), ("user", "notes.txt\né\nf\nTwo")]
    for tab in (page, other):
        expect(replies(tab).locator(".answer")).to_have_text([PLAIN_TEXT, "The quick"])
        expect(box(tab)).to_have_value("")


def test_conversations_are_renamed_exported_and_deleted_with_undo(visit, plain):
    page = visit(plain)
    ask(page, "One")
    button(page, "New chat").click()
    assert ask(page, "Two") == [("user", "Two")]
    act_on(page, "One", "Rename")
    page.keyboard.insert_text("Foxes")
    page.keyboard.press("Enter")
    expect(listed(page)).to_have_text(["Two", "Foxes"])

    def exported(action):
        with page.expect_download() as download:
            act_on(page, "Foxes", action)
        return download.value.path().read_text()

    markdown = f"# Foxes\n\n## You\n\nOne\n\n## tiny/plain\n\n{PLAIN_TEXT}\n"
    assert exported("Export as Markdown") == markdown
    request = json.loads(exported("Export as JSON"))
    assert turns_of(request) == [("user", "One"), ("assistant", PLAIN_TEXT)]
    plain.post(CHAT, **request)

    act_on(page, "Two", "Delete")
    expect(questions(page)).to_have_count(0)
    act_on(page, "Foxes", "Delete")
    expect(listed(page)).to_have_count(0)
    button(page, "Undo").click()
    expect(questions(page)).to_have_text("One")
    other = visit(plain)
    expect(listed(other)).to_have_text(["Foxes"])
    listed(other).click()
    expect(replies(other)).to_contain_text(PLAIN_TEXT)


def test_version_1_of_the_store_opens(visit, plain):
    page = visit(plain, "/health")
    page.evaluate(WRITE_STORE, [1, STORED])
    page.goto(plain.url)
    listed(page).get_by_text("Glazes").click()
    expect(page.get_by_alt_text("tile.gif")).to_have_js_property("naturalWidth", 1)
    expect(replies(page).locator("strong")).to_have_text("white")
    expect(page.get_by_label("Temperature")).to_have_value("0.3")
    for words in ["One pixel.", "Not sent", "Unfinished", "is not served now, so tiny/plain"]:
        expect(page.get_by_role("main")).to_contain_text(words)
    assert ask(page, "") == [
        ("system", "Be brief."),
        ("user", "Why?"),
        ("assistant", "Tin oxide"),
        ("user", "recipe.txt\nSilica 30\nAnd at cone 10?"),
    ]


def test_a_later_version_of_the_store_is_left_alone(visit, plain):
    page = visit(plain, "/health")
    page.evaluate(WRITE_STORE, [99, STORED])
    page.goto(plain.url)
    expect(page.get_by_role("alert")).to_contain_text("A later Kiln")
    expect(say(page, "Hi")).to_contain_text(PLAIN_TEXT)
    assert page.evaluate("indexedDB.databases()") == [{"name": "kiln", "version": 99}]


def test_a_message_is_edited_and_a_reply_is_retried(visit, plain):
    page = visit(plain)
    ask(page, "One")
    ask(page, "Two")
    page.get_by_label("Max tokens").fill("2")
    with page.expect_request(CHAT_URL) as sent:
        button(page, "Retry").last.click()
    assert [text for _, text in turns_of(sent.value.post_data_json)] == ["One", PLAIN_TEXT, "Two"]
    expect(replies(page).locator(".answer")).to_have_text([PLAIN_TEXT, "The quick"])

    button(page, "Edit").first.click()
    page.get_by_label("Edited text").fill("Uno")
    with page.expect_request(CHAT_URL) as sent:
        page.keyboard.press("Enter")
    assert turns_of(sent.value.post_data_json) == [("user", "Uno")]
    expect(questions(page)).to_have_text(["Uno"])
    button(page, "Undo").click()
    expect(questions(page)).to_have_text(["One", "Two"])


def test_a_selection_survives_streaming(visit, plain):
    page = visit(plain)
    page.evaluate(HELD_STREAM)
    reply = say(page, "Hi")
    expect(reply).to_be_attached()
    select = """(node, at) => {
      const text = node.lastChild;
      getSelection().setBaseAndExtent(text, at, text, at + 4);
    }"""
    for start, holder, at, rest, changed in [
        ("Some **bold", ".answer p", 7, " words** go on.", "strong"),
        ("\n\n```python\nif bold", "pre", 3, ': x = "y"\n```', ".string"),
    ]:
        write(page, start)
        expect(reply.locator(holder)).to_contain_text("bold")
        if holder == "pre":
            expect(reply.locator(".keyword")).to_have_text("if")
            holder, at = "pre span:last-of-type", 1
        reply.locator(holder).evaluate(select, at)
        write(page, rest)
        expect(reply.locator(changed)).to_be_visible()
        assert page.evaluate("getSelection().toString()") == "bold"


def test_the_view_follows_a_reply_while_the_box_grows_until_the_reader_scrolls_up(visit, plain):
    page = visit(plain)
    page.evaluate(HELD_STREAM)
    reply = say(page, "Hi")
    expect(reply).to_be_attached()
    for word in ["first", "second"]:
        write(page, "line\n\n" * 40 + f"{word}\n\n")
        expect(reply.get_by_text(word)).to_be_in_viewport()
        page.keyboard.insert_text("draft\n" * 6)
    assert box(page).bounding_box()["height"] > 200
    page.get_by_role("region", name="Conversation").press("Home")
    expect(questions(page)).to_be_in_viewport()
    write(page, "third")
    expect(reply.get_by_text("third")).to_be_attached()
    page.evaluate("new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)))")
    assert questions(page).bounding_box()["y"] > 0


@pytest.mark.parametrize("fault", ["This message is too long", "The server cannot be reached"])
def test_lines_that_fail_leave_one_bubble_and_a_visible_error(visit, cramped, fault):
    page, lines = visit(cramped), "A line.\n" * 60
    if "server" in fault:
        page.route(CHAT_URL, lambda route: route.abort())
    error = say(page, lines).get_by_role("alert")
    for text in ["", lines, ""]:
        expect(error).to_contain_text(fault)
        with page.expect_request(CHAT_URL):
            shown = error.element_handle()
            say(page, text)
        shown.wait_for_element_state("hidden")
    expect(error).to_be_in_viewport(ratio=1)
    expect(questions(page)).to_have_count(1)
    page.unroute(CHAT_URL)
    assert ask(page, "Hi") == [("user", "Hi")]
    expect(page.get_by_role("article", name="You").first).to_contain_text("Not sent")


@pytest.mark.parametrize("way_on", ["Leave out the oldest messages", "Ask in a new chat"])
def test_a_full_context_is_named_and_has_a_way_on(visit, cramped, way_on):
    page = visit(cramped)
    ask(page, "a" * 150)
    ask(page, "b" * 10)
    expect(replies(page).last).to_contain_text(PLAIN_TEXT)
    ask(page, "Hi")
    expect(replies(page).last).to_contain_text("This conversation is too long")
    with page.expect_request(CHAT_URL) as sent:
        button(page, way_on).click()
    kept = ["b" * 10, PLAIN_TEXT] if "oldest" in way_on else []
    assert [text for _, text in turns_of(sent.value.post_data_json)] == [*kept, "Hi"]
    expect(page.locator("article:not(.unseen) .bubble")).to_have_text([*kept[:1], "Hi"])
    expect(replies(page).last).to_contain_text(PLAIN_TEXT)


def test_a_paused_or_killed_server_is_named_and_the_page_follows_its_restart(visit, named):
    with serving(SMOL) as server:
        page = visit(server)
        never_end(page)
        reply = say(page, "Tell a long story.")
        for blow, words in [(signal.SIGSTOP, "stopped answering"), (signal.SIGKILL, "went away")]:
            expect(reply).to_have_attribute("aria-busy", "true")
            expect(reply.locator(".answer")).not_to_be_empty()
            expect(figure(page, "Queue")).to_contain_text("1 running")
            server.process.send_signal(blow)
            expect(reply.get_by_role("alert")).to_contain_text(words)
            expect(figure(page, "Queue")).to_have_text("Queue–stale")
            expect(reply.locator(".answer")).not_to_be_empty()
            if blow == signal.SIGSTOP:
                server.process.send_signal(signal.SIGCONT)
                button(reply, "Retry").click()
    page.unroute(CHAT_URL)
    with running(
        [KILN, "serve", *named, "--device", "cpu", "--port", str(server.port)], server.port
    ):
        expect(page.get_by_title("Choose a model")).to_have_text(named[0])
        button(reply, "Retry").click()
        expect(reply.locator(".answer")).to_have_text("first")


def test_what_is_shown_is_what_is_sent(visit, plain):
    page, held = visit(plain), []
    page.route(CHAT_URL, lambda route: held.append(route))
    box(page).fill("One")
    button(page, "Send").hover()
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        expect(replies(page)).to_have_attribute("aria-busy", "true")
    with page.expect_request("**/metrics"):
        pass
    assert len(held) == 1 and button(page, "Stop").is_visible()
    page.keyboard.press("Escape")
    expect(replies(page)).to_contain_text("Stopped")
    page.unroute(CHAT_URL)
    assert ask(page, "Two") == [("user", "One\n\nTwo")]
    expect(questions(page)).to_have_text(["One", "Two"])


def test_a_bad_setting_is_marked_at_its_field_and_nothing_is_sent(visit, plain):
    page = visit(plain)
    box(page).fill("Hi")
    for label, text in [("Temperature", "1e"), ("Top-p", "7"), ("Max tokens", "1.5")]:
        field = page.get_by_label(label)
        field.fill(text)
        expect(field).to_have_attribute("aria-invalid", "true")
        expect(field).to_have_accessible_description(re.compile("number"))
        box(page).press("Enter")
        expect(field).to_be_focused()
        field.fill("1")
    with page.expect_request(CHAT_URL) as sent:
        box(page).press("Enter")
    expected = {"temperature": 1, "top_p": 1, "max_tokens": 1}
    assert sent.value.post_data_json.items() >= expected.items()
    expect(questions(page)).to_have_text(["Hi"])


def test_a_file_that_cannot_be_sent_is_named_at_once(visit, plain):
    page = visit(plain)
    files = {
        ("paper.pdf", "application/pdf", b"%PDF-1.7"): "PDF is not supported",
        ("notes.png", "image/png", b"Some words"): "it is no image",
        ("a.zip", "application/zip", b"PK\3\4\0\0"): "it is neither an image nor UTF-8 text",
        ("a.gif", "image/gif", GIF): "this model takes no images",
    }
    attach(page, *files, ("main.rs", "", b"fn main() {}"))
    for (name, _, _), cause in files.items():
        expect(page.get_by_role("alert")).to_contain_text(f"{name}: {cause}")
    expect(page.get_by_label("Attached files").get_by_role("button")).to_have_text(["main.rs×"])


def test_an_image_is_attached_if_the_model_takes_them(visit, sighted):
    page, bitmap = visit(sighted), io.BytesIO()
    Image.new("RGB", (3, 2)).save(bitmap, "BMP")
    attach(page, ("a.bmp", "image/bmp", bitmap.getvalue()), ("misnamed.png", "image/png", GIF))
    expect(page.get_by_alt_text("a.bmp")).to_have_attribute("src", re.compile("^data:image/jpeg"))
    button(page, "Remove a.bmp").click()
    with page.expect_response(CHAT_URL) as answer:
        say(page, "What is this?")
    image, text = answer.value.request.post_data_json["messages"][0]["content"]
    assert image["image_url"]["url"] == f"data:image/gif;base64,{base64.b64encode(GIF).decode()}"
    assert (text["text"], answer.value.status) == ("What is this?", 200)
    page.reload()
    expect(questions(page).get_by_alt_text("misnamed.png")).to_have_js_property("naturalWidth", 1)


def test_the_picker_says_what_is_loaded_and_what_would_fit(visit, named):
    flags = ["--threads", "1", "--max-memory", "120MB"]
    with serving_several([*named, SMOL], *flags) as server:
        page = visit(server)
        picker, models = page.get_by_title("Choose a model"), page.get_by_label("Models")
        picker.click()
        expect(models.locator("span")).to_have_text(["Fits", "Fits", "Too large"])
        expect(models.get_by_role("button").last).to_be_disabled()
        models.get_by_text(named[1]).click()
        picker.click()
        expect(models.locator("span")).to_contain_text(["room", "Loaded", "Too large"])
        assert server.loaded() == named[1:]
        models.get_by_text(named[0]).click()
        expect(say(page, "Hi").locator(".answer")).to_have_text("first")
        assert server.loaded() == named[:1]


def test_a_load_shows_its_progress(visit, named):
    with serving_several([named[0], SMOL]) as server:
        page, states = visit(server), []
        picker = page.get_by_title("Choose a model")
        picker.click()
        page.get_by_label("Models").get_by_text(SMOL).click()

        def has_loaded():
            states.append(server.http.get("/models/loaded").json())
            return states[-1]["models"]

        wait_until(has_loaded, "the model is loaded")
        # The page polls too seldom for so small a model, so it is shown that moment again.
        state = next(it for it in states if it["loading"] and it["loading"][0]["done"])
        page.route("**/models/loaded", lambda route: route.fulfill(json=state))
        (load,) = state["loading"]
        bar = page.get_by_role("progressbar", name="Loading: reading weights")
        expect(bar).to_have_js_property("value", load["done"] / load["total"])
        page.unroute("**/models/loaded")
        expect(page.get_by_role("progressbar")).to_be_hidden()


def test_speech_is_dictated_uploaded_or_recorded_and_the_microphone_is_released(
    visit, named, tmp_path
):
    with serving_several([named[0], TINY]) as server:
        page = visit(server)
        page.evaluate(WATCH_MICROPHONE)

        def record(start, stop):
            button(page, start).dblclick()
            expect(button(page, stop)).to_be_visible()
            # The length of the recording, which is the fake microphone's beeps.
            page.wait_for_timeout(1000)
            button(page, stop).click()
            expect(button(page, start)).to_be_visible()
            assert page.evaluate("tracks.splice(0).map((it) => it.readyState)") == ["ended"]

        def hear_words(route):
            assert route.fetch().ok
            route.fulfill(json={"text": " spoken words"})

        page.route("**/audio/transcriptions", hear_words, times=1)
        box(page).fill("Typed")
        record("Dictate", "Stop dictating")
        expect(box(page)).to_have_value("Typed spoken words")

        page.get_by_title("Choose a model").click()
        page.get_by_label("Models").get_by_text(TINY).click()
        expect(box(page)).to_be_hidden()
        with page.expect_file_chooser() as chooser:
            button(page, "Upload audio").click()
        chooser.value.set_files(write_wav(tmp_path / "silence.wav", np.zeros(RATE)))
        expect(replies(page).first).to_contain_text("(no speech)")
        record("Record", "Stop recording")
        expect(replies(page).nth(1)).to_contain_text("Transcribed in")


def test_a_server_with_no_model_says_what_to_do(visit, tmp_path, monkeypatch):
    for name in ["HOME", "HF_HUB_CACHE", "OLLAMA_MODELS"]:
        monkeypatch.setenv(name, str(tmp_path))
    with serving_several([]) as server:
        expect(visit(server).get_by_text("kiln pull")).to_be_visible()


def test_the_page_asks_for_a_key(visit, plain_folder):
    with serving(plain_folder, "--api-key", "sesame") as server:
        page = visit(server)
        for key, advice in [("wrong", "this tab only"), ("sesame", "refused")]:
            expect(page.get_by_role("dialog")).to_contain_text(advice)
            page.keyboard.insert_text(key)
            page.keyboard.press("Enter")
        expect(say(page, "Hi")).to_contain_text(PLAIN_TEXT)
        expect(figure(page, "Memory")).to_contain_text("planned")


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
    button(page, "Chats").click()
    listed(page).click()
    expect(page.get_by_role("navigation")).to_be_hidden()


def test_a_move_to_the_cpu_is_shown(visit, tmp_path, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "none.json"))
    with serving(write_scripted(tmp_path, ["Hello"]), device="auto") as server:
        expect(visit(server).locator("#remarks")).to_contain_text("using the CPU, because")
