"""What a release showed to programs is still there. The library has a test of its own."""

from pathlib import Path

from support.surface import surface

RELEASES = sorted((Path(__file__).parent / "releases").glob("*.txt"))


def test_no_command_flag_field_or_metric_of_a_release_is_gone(tmp_path):
    released = {line for release in RELEASES for line in release.read_text().splitlines()}
    assert "kiln serve --port VALUE" in released
    assert sorted(released - surface(tmp_path)) == []
