"""examples/continuous_batching.py, on pretrained GPT-2."""

import runpy
from pathlib import Path

import pytest

import attnhub

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "continuous_batching.py"))


def test_batched_requests_get_the_tokens_of_greedy_decoding(capsys):
    EXAMPLE["main"]()
    printed = capsys.readouterr().out
    assert "queries [1, 8]" in printed and "' seven, eight, nine,'" in printed and "Every request got" in printed


def test_other_tokens_fail(monkeypatch):
    monkeypatch.setattr(attnhub, "plan", lambda *_: lambda spec, q, k, v: q)
    with pytest.raises(SystemExit, match="greedy decoding writes"):
        EXAMPLE["main"]()


def test_a_request_that_could_never_start_is_refused():
    with pytest.raises(ValueError, match="longer than the whole cache"):
        EXAMPLE["serve"](None, [EXAMPLE["Request"](0, [0], 65)])
