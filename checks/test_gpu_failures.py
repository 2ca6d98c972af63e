"""What a user sees when the GPU loses work, or is not there."""

import subprocess
from pathlib import Path

from support.harness import serving
from support.tiny_models import write_hybrid

REQUEST = {"prompt": list(range(5, 45)), "max_tokens": 8, "temperature": 0, "ignore_eos": True}


def test_a_dropped_submission_fails_its_request_and_spoils_no_later_one(tmp_path, monkeypatch):
    source, trigger = Path(__file__).with_name("dropping_vulkan.c"), tmp_path / "drop"
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-o", tmp_path / "libvulkan.so.1"]
    subprocess.run(["cc", source, *flags], check=True)
    real = subprocess.check_output(["cc", "-print-file-name=libvulkan.so.1"], text=True)
    monkeypatch.setenv("REAL_VULKAN", real.strip())
    monkeypatch.setenv("DROP_WHEN", str(trigger))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    (tmp_path / "model").mkdir()
    with serving(write_hybrid(tmp_path / "model"), device="gpu") as server:
        right = server.post("/v1/completions", **REQUEST)["choices"][0]["text"]
        server.wait_until_idle()
        trigger.touch()
        dropped = server.http.post("/v1/completions", json=REQUEST)
        assert not trigger.exists()
        assert dropped.status_code >= 500 and "dropped or killed" in dropped.text, dropped.text
        for _ in range(2):
            later = server.http.post("/v1/completions", json=REQUEST)
            assert later.status_code == 503 or later.json()["choices"][0]["text"] == right


def test_a_move_to_the_cpu_is_told(tmp_path, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "none.json"))
    with serving(write_hybrid(tmp_path), device="auto") as server:
        (notice,) = server.http.get("/v1/models").json()["data"][0]["kiln"]["fallbacks"]
        assert notice.startswith("using the CPU, because no hardware GPU")
        assert notice in server.log()
