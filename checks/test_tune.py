"""`kiln tune`, on the software adapter."""

import os
import subprocess

from support.harness import KILN, serving
from support.tiny_models import write_hybrid


def test_a_tuned_table_is_kept_and_used_and_a_damaged_one_is_not(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    model = write_hybrid(tmp_path / "model")
    monkeypatch.setenv("KILN_HOME", str(tmp_path))
    flags = ["--device", "gpu", "--seconds", "1", "--prefill-tokens", "32"]
    report = subprocess.check_output([KILN, "tune", model, *flags], text=True)
    (table,) = (tmp_path / "tuning").iterdir()
    assert "decoding" in report and str(table) in report
    with serving(model, device="gpu") as server:
        assert "software, tuned tuning" in server.log() and "kiln tune" not in server.log()
    os.truncate(table, 100)
    with serving(model, device="gpu") as server:
        assert "software tuning" in server.log() and server.log().count("kiln tune") == 1


def test_the_cpu_is_refused():
    run = subprocess.run([KILN, "tune", "--device", "cpu"], capture_output=True, check=False)
    assert run.returncode == 1 and b"only a GPU" in run.stderr
