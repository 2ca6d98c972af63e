"""Starts the real binary, and gives strict clients of it."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import anthropic
import httpx
import openai

ROOT = Path(__file__).resolve().parents[2]
KILN = str(Path(os.environ.get("KILN_BIN", ROOT / "target/release/kiln")).resolve())
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Only there to end a hang: a first start downloads the model, and CI machines are slow.
PATIENCE_SECONDS = 600


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_until(condition: Callable[[], object], what: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)


class Server:
    """A process that speaks Kiln's HTTP APIs on loopback."""

    def __init__(self, process: subprocess.Popen[bytes], port: int, log: Path) -> None:
        self.process, self.port, self.log_path = process, port, log
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(
            base_url=self.url,
            timeout=PATIENCE_SECONDS,
            trust_env=False,
            limits=httpx.Limits(max_connections=None),
        )

    def sdk_options(self, api_key: str = "unused") -> dict[str, Any]:
        """Every reply is checked against the SDK's types, and no failure is retried."""
        return {
            "api_key": api_key,
            "max_retries": 0,
            "timeout": PATIENCE_SECONDS,
            "_strict_response_validation": True,
        }

    @cached_property
    def openai(self) -> openai.OpenAI:
        return openai.OpenAI(base_url=f"{self.url}/v1", **self.sdk_options())

    @cached_property
    def anthropic(self) -> anthropic.Anthropic:
        return anthropic.Anthropic(base_url=self.url, **self.sdk_options())

    @cached_property
    def model(self) -> str:
        return str(self.http.get("/v1/models").json()["data"][0]["id"])

    def post(self, path: str, **body: Any) -> Any:
        """The JSON of a request that must succeed."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path: str, **body: Any) -> list[Any]:
        """The data of a whole stream."""
        response = self.http.post(path, json={**body, "stream": True})
        assert response.status_code == 200, response.text
        lines = response.text.split("\n")
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    def metrics(self) -> dict[str, float]:
        lines = self.http.get("/metrics").text.splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in samples}

    def wait_until_idle(self) -> None:
        def is_idle() -> bool:
            metrics = self.metrics()
            load = ("kiln_requests_running", "kiln_requests_waiting", "kiln_cache_pages_used")
            return not any(metrics[name] for name in load)

        wait_until(is_idle, "the server is idle")

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def peak_memory(self) -> int:
        """The most bytes that were ever resident. Linux only."""
        return self.memory("VmHWM")

    def memory(self, field: str = "VmRSS") -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) * 1024

    def loaded(self) -> list[str]:
        return [model["id"] for model in self.http.get("/models/loaded").json()["models"]]

    def is_healthy(self) -> bool:
        assert self.process.poll() is None, f"the server exited:\n{self.log()}"
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    def stop(self) -> None:
        self.http.close()
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(15)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


@contextmanager
def running(command: list[str], port: int | None = None) -> Iterator[Server]:
    """Runs a command from when it is healthy until the block ends. Without `port`, it gets one."""
    if port is None:
        port = free_port()
        command = [*command, "--port", str(port)]
    with tempfile.NamedTemporaryFile(prefix="kiln-", suffix=".log") as log:
        # Unless it is told otherwise, a server starts cold and leaves nothing behind.
        environment = {"KILN_DISK_CACHE": "off", **os.environ}
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )
        server = Server(process, port, Path(log.name))
        try:
            wait_until(server.is_healthy, "the server is healthy", PATIENCE_SECONDS)
            yield server
        finally:
            server.stop()


@contextmanager
def serving(model: str | Path, *flags: str, device: str = "cpu") -> Iterator[Server]:
    """`kiln serve`, which must not panic."""
    with serving_several([model], *flags, device=device) as server:
        yield server


@contextmanager
def serving_several(
    models: Sequence[str | Path], *flags: str, device: str = "cpu"
) -> Iterator[Server]:
    with running([KILN, "serve", *map(str, models), "--device", device, *flags]) as server:
        yield server
        assert "panicked" not in server.log(), server.log()


def user(text: Any) -> dict[str, Any]:
    return {"role": "user", "content": text}
