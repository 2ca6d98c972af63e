"""`--max-memory` under a crowd. `manual/test_memory_ceiling_in_full.py` has a larger cache."""

import sys

import pytest

from support.crowd import (
    assert_a_crowd_gets_what_each_gets_alone,
    assert_the_ceiling_holds,
    random_tokens,
    score_a_long_prompt,
)
from support.harness import serving
from support.samples import COMPLETIONS
from support.tiny_models import write_hybrid

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")


def test_a_crowd_outgrows_a_real_models_cache():
    assert_the_ceiling_holds(470)


def test_a_crowd_outnumbers_a_hybrid_models_slots(tmp_path):
    flags = ["--max-memory", "100MB", "--max-num-seqs", "4", "--max-model-len", "2048"]
    with serving(write_hybrid(tmp_path), *flags) as server:
        assert 0 < server.metrics()["kiln_cache_slots"] < 64
        assert_a_crowd_gets_what_each_gets_alone(server, prompt=300, reply=40)
        score_a_long_prompt(server, 1000)

        request = {"prompt": random_tokens(2000, 0), "echo": True, "logprobs": 20, "n": 8}
        response = server.http.post(COMPLETIONS, json=request)
        assert (response.status_code, response.json()["error"]["param"]) == (400, "logprobs")
        assert server.peak_memory() < 100e6
