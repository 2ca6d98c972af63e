"""Keys, Host and Origin, CORS, and what a request may make the server read."""

import base64
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic
import openai
import pytest

from support.harness import KILN, serving, user
from support.samples import CHAT, CHAT_ROUTES, GIF, MESSAGES, RESPONSES, ROUTES, asking


def image_part(route, url):
    if route == MESSAGES:
        return {"type": "image", "source": {"type": "url", "url": url}}
    if route == RESPONSES:
        return {"type": "input_image", "image_url": url}
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.fixture
def website():
    """A local site's port, and the paths that it has been asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            elsewhere = f"http://127.0.0.1:{self.server.server_port}/picture.gif"
            moved = {"/moved": "/picture.gif", "/away": elsewhere, "/loop": "/loop"}.get(self.path)
            self.send_response(302 if moved else 200 if self.path == "/picture.gif" else 404)
            if moved:
                self.send_header("location", moved)
            self.send_header("content-length", str(len(GIF)))
            self.end_headers()
            self.wfile.write(GIF)

    with HTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,)).start()
        yield site.server_port, asked
        site.shutdown()


def failed_start(*flags):
    """The folder does not exist, so any other complaint comes before a model is loaded."""
    command = [KILN, "serve", "/no/such/model", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode != 0
    return result.stderr


def test_a_bind_beyond_loopback_needs_a_key():
    message = failed_start("--host", "0.0.0.0")
    assert "--api-key" in message and "--allow-no-api-key" in message


def test_a_busy_port_is_named(plain):
    assert f"port {plain.port} is already in use" in failed_start("--port", str(plain.port))


def test_a_key_guards_all_but_health_and_the_page(plain_folder):
    with serving(plain_folder, "--api-key", "sesame") as server:
        for path in [*ROUTES, f"{MESSAGES}/count_tokens", "/tokenize", "/detokenize"]:
            assert server.http.post(path, json={}).status_code == 401
        statuses = [server.http.get(it).status_code for it in ("/v1/models", "/metrics", "/")]
        assert statuses == [401, 401, 200]

        request = {"model": str(plain_folder), "messages": [user("Hi")], "max_tokens": 4}
        with pytest.raises(openai.AuthenticationError):
            server.openai.chat.completions.create(**request)
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            server.anthropic.messages.create(**request)
        server.openai.api_key = server.anthropic.api_key = "sesame"
        assert server.openai.chat.completions.create(**request).choices
        assert server.anthropic.messages.create(**request).content

        headers = {"x-api-key": "sesame", "host": "studio.test", "origin": "https://ui.test"}
        assert server.http.get("/v1/models", headers=headers).status_code == 200
        assert "sesame" not in server.log()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "rebound.test"}, 403),
        ({"host": "rebound.test", "origin": "http://rebound.test"}, 403),
        ({"origin": "https://page.test"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:1", "origin": "http://localhost:1"}, 200),
    ],
)
def test_without_a_key_another_sites_page_cannot_drive_the_server(plain, headers, status):
    response = plain.http.post(CHAT, json=asking(CHAT), headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_cors_and_other_host_names_are_opt_in(plain_folder):
    origin = "https://ui.test"
    with serving(plain_folder, "--cors-origin", origin, "--allow-host", "studio.test") as server:
        wish = {"access-control-request-method": "POST", "access-control-request-headers": "x-a"}
        preflight = server.http.options(CHAT, headers={"origin": origin, **wish})
        assert preflight.headers["access-control-allow-headers"] == "x-a"
        error = server.http.post(CHAT, json={}, headers={"origin": origin, "host": "studio.test"})
        assert (error.status_code, error.headers["access-control-allow-origin"]) == (400, origin)
        other = server.http.options(CHAT, headers={"origin": "https://other.test", **wish})
        assert other.status_code == 403


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_no_path_or_url_of_another_host_is_read(sighted, website, tmp_path, route):
    port, asked = website
    picture = tmp_path / "picture.gif"
    picture.write_bytes(GIF)
    for place in [f"http://127.0.0.1:{port}/picture.gif", picture.as_uri(), str(picture)]:
        response = sighted.http.post(route, json=asking(route, [image_part(route, place)]))
        assert response.status_code == 400 and "allowed" in response.text
    schema = {"$ref": f"http://localhost:{port}/schema.json"}
    assert sighted.http.post(route, json=asking(route, guided_json=schema)).status_code == 400
    assert asked == []


def test_an_allowed_host_is_fetched_from_and_cannot_redirect_to_another(sighted, website):
    port, asked = website

    def tokenize(url):
        return sighted.http.post("/tokenize", json={"messages": [user([image_part(CHAT, url)])]})

    sent = tokenize(f"data:image/gif;base64,{base64.b64encode(GIF).decode()}").json()
    assert sent["count"] > 64
    assert tokenize(f"http://localhost:{port}/moved").json() == sent
    for path, cause in [("away", "not allowed"), ("loop", "redirects"), ("missing", "404")]:
        response = tokenize(f"http://localhost:{port}/{path}")
        assert response.status_code == 400 and cause in response.text
    assert asked.count("/picture.gif") == 1


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_an_image_for_a_model_with_no_tower_is_refused(plain, route):
    part = image_part(route, "data:image/png;base64,AAAA")
    response = plain.http.post(route, json=asking(route, [part]))
    assert response.status_code == 400 and "takes no images" in response.text
