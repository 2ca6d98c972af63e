"""Servers that the checks share. `KILN_BIN` names the binary; the default is the release build."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from support.harness import SMOL, Server, serving
from support.samples import AGENT, PLAIN
from support.tiny_models import write_scripted

# These need torch, mlx, a hardware GPU or many minutes; name the folder to run them.
collect_ignore = ["manual"]


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Keeps the developer's settings out of the checks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILN_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def smol() -> Iterator[Server]:
    """Real weights, on the CPU."""
    with serving(SMOL) as server:
        yield server


@pytest.fixture(scope="session")
def sighted() -> Iterator[Server]:
    """A real model that takes images. It may fetch them from `localhost`, under that name only."""
    with serving(
        "HuggingFaceTB/SmolVLM-256M-Instruct", "--allow-media-host", "localhost"
    ) as server:
        yield server


@pytest.fixture(scope="session")
def plain_folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_scripted(tmp_path_factory.mktemp("plain"), PLAIN)


@pytest.fixture(scope="session")
def plain(plain_folder: Path) -> Iterator[Server]:
    """Always says `PLAIN`."""
    with serving(plain_folder, "--served-model-name", "tiny/plain", "--threads", "1") as server:
        yield server


@pytest.fixture(scope="session")
def agent(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """Always says `AGENT`: it thinks, speaks and makes two calls."""
    folder = write_scripted(tmp_path_factory.mktemp("agent"), AGENT)
    with serving(folder, "--threads", "1") as server:
        yield server
