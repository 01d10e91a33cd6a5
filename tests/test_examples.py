"""The examples of masks and scores, each of which checks itself against a dense computation."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["nsa", "pair_bias", "speculative_tree", "swin"])
def test_example_matches_its_dense_computation(name, capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"), run_name="__main__")
    assert "match the dense computation" in capsys.readouterr().out
