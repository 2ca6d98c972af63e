"""The memory check of CI, with a cache and a scored prompt of thousands of tokens."""

from support.crowd import assert_the_ceiling_holds


def test_a_crowd_and_a_long_scored_prompt_stay_under_600_mb():
    assert_the_ceiling_holds(600)
