"""`kiln show`, `list` and `rm`, short names, `config.toml`, and the recipes for services."""

import configparser
import json
import os
import plistlib
import re
import shlex
import shutil
import subprocess

import pytest

from support.harness import KILN, ROOT, SMOL, free_port, running, serving_several, wait_until
from support.samples import CHAT, asking, text_of
from support.tiny_models import write_scripted


def kiln(*words, answer=""):
    return subprocess.run([KILN, *map(str, words)], capture_output=True, text=True, input=answer)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache of Hugging Face's, and no settings."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("KILN_HOME", str(tmp_path))
    return tmp_path / "hub"


def add_model(cache, name, word):
    repository = cache / f"models--{name.replace('/', '--')}"
    (repository / "snapshots/c0ffee").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("c0ffee")
    return write_scripted(repository / "snapshots/c0ffee", [word])


def test_whether_a_model_fits_is_known_before_its_weights_are_downloaded(cache):
    shown = json.loads(kiln("show", SMOL, "--device", "cpu", "--json").stdout)
    # Its card gives 134,515,008 parameters of 16 bits.
    assert shown["weights_bytes"] == pytest.approx(2 * 134_515_008, rel=0.001)
    assert (shown["fits"], shown["context_length"], shown["downloaded"]) == (True, 8192, False)
    cramped = ["--device", "cpu", "--max-memory", "200MB"]
    assert not json.loads(kiln("show", SMOL, *cramped, "--json").stdout)["fits"]
    assert "269 MB" in kiln("run", SMOL, "Hi", *cramped).stderr
    assert sum(file.stat().st_size for file in cache.rglob("*")) < 20e6
    assert kiln("list").stdout == ""


def test_short_names_lists_and_removal(cache):
    for name, word in [("one/Tiny-Chat", "first"), ("one/twin", "second"), ("two/twin", "third")]:
        add_model(cache, name, word)
    assert kiln("run", "tiny-chat", "Hi", "--device", "cpu").stdout == "first\n"
    assert "did you mean one/Tiny-Chat?" in kiln("run", "tiny-caht", "Hi").stderr
    assert "one/twin, two/twin" in kiln("run", "twin", "Hi").stderr
    first = json.loads(kiln("list", "--json").stdout)[0]
    expected = {"name": "one/Tiny-Chat", "format": "safetensors", "bits": 32, "kind": "text"}
    assert {key: first[key] for key in expected} == expected

    assert kiln("rm", "two/twin").returncode == kiln("rm", "two/twin", answer="n\n").returncode == 1
    assert kiln("rm", first["path"], "--yes").returncode == 1
    assert kiln("rm", "two/twin", answer="y\n").returncode == 0
    assert [line.split()[0] for line in kiln("list").stdout.splitlines()] == [
        "one/Tiny-Chat",
        "one/twin",
    ]


def test_a_server_with_no_model_follows_the_disk(cache):
    with serving_several([]) as server:
        assert "kiln pull" in server.http.post(CHAT, json=asking(CHAT)).text
        add_model(cache, "one/late", "here")
        (add_model(cache, "one/foreign", "never") / "config.json").write_text('{"model_type": "x"}')
        gone = add_model(cache, "one/gone", "never")
        assert [model.id for model in server.openai.models.list()] == ["one/gone", "one/late"]
        shutil.rmtree(gone)
        assert [model.id for model in server.openai.models.list()] == ["one/late"]
        assert text_of(CHAT, server.post(CHAT, **asking(CHAT))) == "here"


def test_the_archives_binary_serves_what_is_downloaded_or_says_what_to_do(
    cache, tmp_path, monkeypatch
):
    archive = subprocess.check_output(
        [ROOT / "scripts/package.sh", tmp_path], env=os.environ | {"KILN_BIN": KILN}, text=True
    )
    shutil.unpack_archive(archive.strip(), tmp_path / "unpacked")
    (binary,) = (tmp_path / "unpacked").glob("*/kiln")
    monkeypatch.chdir(tmp_path)
    port = free_port()
    (tmp_path / "config.toml").write_text(f'port = {port}\ndevice = "cpu"')
    with running([str(binary), "serve"], port) as server:
        advice = r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\S+ warning: there is no model yet.*`kiln pull "
        wait_until(lambda: re.search(advice, server.log(), re.MULTILINE), "the log gives advice")
    add_model(cache, "one/only", "here")
    with running([str(binary), "serve"], port) as server:
        assert text_of(CHAT, server.post(CHAT, **asking(CHAT))) == "here"
        assert server.http.get("/page/main.js").status_code == 200
        assert "no model yet" not in server.log()


def test_a_flag_overrides_a_setting_and_a_wrong_one_is_named_with_its_line(cache):
    add_model(cache, "one/model", "word")
    settings = cache.parent / "config.toml"
    settings.write_text('device = "cpu"\n[models.model]\naliases = ["m"]\nmax_model_len = 512\n')
    for flags, context in [([], 512), (["--max-model-len", 1024], 1024)]:
        assert json.loads(kiln("show", "m", "--json", *flags).stdout)["context_length"] == context
    settings.write_text(settings.read_text() + "contxt = 3\n")
    assert f"{settings}, line 5, `contxt = 3`: unknown field" in kiln("show", "m").stderr


def launchd_command(home):
    return plistlib.loads((ROOT / "services/kiln.plist").read_bytes())["ProgramArguments"]


def systemd_command(home):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(ROOT / "services/kiln.service")
    return shlex.split(unit["Service"]["ExecStart"].replace("%h", str(home)))


@pytest.mark.parametrize("command", [launchd_command, systemd_command])
def test_a_services_command_serves_in_a_bare_environment_and_stops_cleanly(command, cache):
    home, port = cache.parent, free_port()
    for folder in [".cargo/bin", "Library/Logs"]:
        (home / folder).mkdir(parents=True)
    os.symlink(KILN, home / ".cargo/bin/kiln")
    add_model(home / ".cache/huggingface/hub", "one/model", "served")
    (home / "config.toml").write_text(f'device = "cpu"\nport = {port}\n')
    bare = ["env", "-i", "-C", "/", f"HOME={home}", f"KILN_HOME={home}"]
    with running([*bare, *command(home)], port) as server:
        assert text_of(CHAT, server.post(CHAT, **asking(CHAT))) == "served"
    # Either manager would restart it after any other status.
    assert server.process.returncode == 0
