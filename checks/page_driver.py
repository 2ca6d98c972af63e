"""Drives the chat page as a reader does."""

import json
from typing import Any

from playwright.sync_api import FilePayload, Locator, Page, expect

CHAT_URL = "**/chat/completions"

# Stands in for the server's stream, so that a check decides when each word arrives.
HELD_STREAM = """() => {
  const real = fetch;
  window.fetch = async (path, options) => {
    if (path !== "v1/chat/completions") return real(path, options);
    const start = (stream) => (window.write = (data) => stream.enqueue(`data: ${data}\\n\\n`));
    return new Response(new ReadableStream({ start }).pipeThrough(new TextEncoderStream()));
  };
}"""


def box(page: Page) -> Locator:
    return page.get_by_label("Message", exact=True)


def button(within: Page | Locator, name: str) -> Locator:
    return within.get_by_role("button", name=name, exact=True)


def questions(page: Page) -> Locator:
    return page.get_by_role("article", name="You").locator(".bubble")


def replies(page: Page) -> Locator:
    return page.get_by_role("article", name="Reply")


def listed(page: Page) -> Locator:
    return page.get_by_role("navigation").get_by_role("link")


def say(page: Page, text: str) -> Locator:
    """By keyboard alone. Returns the reply."""
    expect(box(page)).to_be_focused()
    earlier = replies(page).count()
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")
    return replies(page).nth(earlier)


def ask(page: Page, text: str) -> list[tuple[str, str]]:
    """Waits for the end of the reply. Returns the roles and texts that the model was sent."""
    box(page).focus()
    with page.expect_request(CHAT_URL) as sent:
        expect(say(page, text)).to_have_attribute("aria-busy", "false")
    return turns_of(sent.value.post_data_json)


def turns_of(request: Any) -> list[tuple[str, str]]:
    def text(content: Any) -> str:
        return content if isinstance(content, str) else "".join(it["text"] for it in content)

    return [(message["role"], text(message["content"])) for message in request["messages"]]


def never_end(page: Page) -> None:
    page.route(
        CHAT_URL,
        lambda route: route.continue_(
            post_data=json.dumps({**(route.request.post_data_json or {}), "ignore_eos": True})
        ),
    )


def write(page: Page, text: str) -> None:
    """Adds to a reply that `HELD_STREAM` holds."""
    page.evaluate("data => write(data)", json.dumps({"choices": [{"delta": {"content": text}}]}))


def attach(page: Page, *files: tuple[str, str, bytes]) -> None:
    with page.expect_file_chooser() as chooser:
        button(page, "Attach").click()
    chooser.value.set_files([FilePayload(name=it[0], mimeType=it[1], buffer=it[2]) for it in files])


def act_on(page: Page, title: str, action: str) -> None:
    button(page, f"Actions for {title}").click()
    button(page, action).click()
