"""examples/gpt2.py: once as the README runs it, then on a tiny model for its inputs and its verdict."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from attnhub import attention
from attnhub.integrations.transformers import hooks

EXAMPLE = Path(__file__).parents[1] / "examples" / "gpt2.py"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs the example on a random model of 40 positions, whose tokens are bytes."""
    folder = tmp_path_factory.mktemp("tiny-gpt2")
    letters = [chr(code) for code in (*range(33, 127), *range(161, 324))]
    tokenizer = transformers.GPT2Tokenizer({letter: n for n, letter in enumerate(letters)}, [])
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_positions=40, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    main = runpy.run_path(str(EXAMPLE))["main"]
    return lambda *arguments: main(["--model", str(folder), *map(str, arguments)])


def test_pretrained_gpt2_agrees_with_its_own_attention():
    result = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    for expected in ("\nforward ", "\nbackward ", "loss 3.43", "They agree", "said Alice"):
        assert expected in result.stdout


@pytest.mark.parametrize("content", ["café\nau lait".encode(), "\ufeffcafé\r\nau lait".encode()])
def test_file_reads_as_the_same_text(run, content, tmp_path, capsys):
    (tmp_path / "text").write_bytes(content)
    run("--file", tmp_path / "text")
    from_file = capsys.readouterr().out
    run("--text", "café\nau lait")
    assert "13 tokens" in from_file and from_file == capsys.readouterr().out


def test_long_text_is_cut_and_says_so(run, capsys):
    run("--text", "x" * 100)
    assert "has 100 tokens. Using the first 20" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (b"x", "single token"),
        ("café au lait".encode("cp1252"), "not UTF-8.*byte 3"),
        ("au lait".encode("utf-16"), "not UTF-8"),
        (None, "Cannot read .*No such file"),
    ],
)
def test_unusable_file_is_explained(run, content, message, tmp_path):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run("--file", tmp_path / "text")


@pytest.mark.parametrize(
    "spoiled",
    [
        lambda spec, q, k, v: attention(spec.replace(mask=None), q, k, v),
        lambda spec, q, k, v: attention(spec, q, k, 0.5 * (v + v.detach())),
        lambda spec, q, k, v: attention(spec, q, k, v) * torch.nan,
    ],
    ids=["no_mask", "only_a_gradient", "nan"],
)
def test_disagreement_fails(run, spoiled, monkeypatch):
    monkeypatch.setattr(hooks, "attention", spoiled)
    with pytest.raises(SystemExit, match="disagree"):
        run("--text", "some words")
