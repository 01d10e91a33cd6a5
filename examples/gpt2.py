"""Runs pretrained GPT-2 with its attention through attnhub, and checks it against the model's own.

Needs no GPU, and uses one if there is one. The first run downloads the model, about 550 MB.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import attnhub
from attnhub.integrations.transformers import register

# The opening of Lewis Carroll's Alice's Adventures in Wonderland (1865).
ALICE = (
    "Alice was beginning to get very tired of sitting by her sister on the bank, and of having nothing to do: once or "
    "twice she had peeped into the book her sister was reading, but it had no pictures or conversations in it, "
    '"and what is the use of a book," thought Alice "without pictures or conversations?" So she was considering in '
    "her own mind (as well as she could, for the hot day made her feel very sleepy and stupid), whether the pleasure "
    "of making a daisy-chain would be worth the trouble of getting up and picking the daisies, when suddenly a White "
    "Rabbit with pink eyes ran close by her."
)
NEW_TOKENS = 20
TOLERANCE = 1e-3  # of the largest value: float32 sums, taken in another order through every layer


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--text", default=ALICE, help="the text to run on (default: the opening of Alice)")
    source.add_argument("--file", type=Path, help="a UTF-8 text file to run on")
    parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2 checkpoint's name or folder")
    options = parser.parse_args(argv)
    text = options.text if options.file is None else read(options.file)
    if not text.strip():
        sys.exit("The text is empty.")

    register()
    model, tokenizer = load(options.model)
    ids = tokenize(tokenizer, text, model.config.n_positions - NEW_TOKENS).to(model.device)
    print(f"{options.model} on {model.device}, {ids.shape[1]} tokens\n\n{explain(model, ids.shape[1])}\n")

    ours, theirs = run(model, ids, "attnhub"), run(model, ids, "eager")
    print(f"loss {ours['loss'][0]:.6f} with attnhub, {theirs['loss'][0]:.6f} with the model's own eager attention")
    print("largest difference, as a share of the largest value:")
    differences = {name: difference(ours[name], theirs[name]) for name in ours}
    for name, value in differences.items():
        print(f"  {name:10}{value:.1e}")
    if not all(value <= TOLERANCE for value in differences.values()):
        sys.exit(f"attnhub and eager attention disagree by more than {TOLERANCE:.0e}.")
    print(f"They agree within {TOLERANCE:.0e}.\n")

    model.set_attn_implementation("attnhub")
    written = model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    print(f"continuation: {tokenizer.decode(written[0, ids.shape[1] :])!a}")


def read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}). Save it as UTF-8.")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")


def load(name: str) -> tuple[Any, Any]:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        model: Any = transformers.GPT2LMHeadModel.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        sys.exit(f"Cannot load {name}: {error}")
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer


def tokenize(tokenizer: Any, text: str, limit: int) -> torch.Tensor:
    ids = tokenizer(text).input_ids
    if len(ids) < 2:
        sys.exit("The text is a single token, and a loss needs at least two.")
    if len(ids) > limit:
        print(f"The text has {len(ids)} tokens. Using the first {limit}, to fit the model with its continuation.")
    return torch.tensor([ids[:limit]])


def explain(model: Any, tokens: int) -> object:
    """The call that each layer makes."""
    heads = model.config.n_head
    x = torch.empty(1, tokens, heads, model.config.n_embd // heads, device=model.device)
    return attnhub.explain(attnhub.Spec(mask=attnhub.masks.causal()), x, x, x, return_lse=True)


def run(model: Any, ids: torch.Tensor, implementation: str) -> dict[str, list[torch.Tensor]]:
    model.set_attn_implementation(implementation)
    result = model(ids, labels=ids, use_cache=False)
    gradients = torch.autograd.grad(result.loss, list(model.parameters()))
    return {"logits": [result.logits.detach()], "loss": [result.loss.detach()], "gradients": list(gradients)}


def difference(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
    """The worst over the tensors, each against its own largest value. NaN if any holds a NaN."""
    shares = [(a - b).abs().max() / b.abs().max().clamp(min=1e-6) for a, b in zip(ours, theirs, strict=True)]
    return torch.stack(shares).max().item()


if __name__ == "__main__":
    main()
