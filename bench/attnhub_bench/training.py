"""Trains one GPT-2-shaped model twice, with attnhub's attention and with eager attention, and compares the losses."""

from __future__ import annotations

import copy
import statistics
import time
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import attnhub
from attnhub_bench.models import load_transformers
from attnhub_bench.tables import render

LARGEST_GAP = 0.02  # between the losses at any step, as a share of the first loss
LEAST_FALL = 0.1  # likewise


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    width: int
    vocabulary: int
    batch: int
    tokens: int
    learning_rate: float


GPT2 = Shape(layers=12, heads=12, width=768, vocabulary=50257, batch=4, tokens=1024, learning_rate=1e-4)
TINY = Shape(layers=2, heads=2, width=32, vocabulary=256, batch=2, tokens=48, learning_rate=1e-2)


@dataclass(frozen=True)
class Curve:
    losses: list[float]
    step_ms: float  # the median, which leaves compiling out


@dataclass(frozen=True)
class Curves:
    ours: Curve
    eager: Curve

    @property
    def gaps(self) -> list[float]:
        return [abs(ours - eager) for ours, eager in zip(self.ours.losses, self.eager.losses, strict=True)]

    @property
    def passed(self) -> bool:
        first, last = self.eager.losses[0], self.ours.losses[-1]
        return all(gap <= LARGEST_GAP * first for gap in self.gaps) and last <= (1 - LEAST_FALL) * first


def compare_training(shape: Shape, device: str, backend: str | None, steps: int) -> Curves:
    transformers = load_transformers()
    config = transformers.GPT2Config(
        n_layer=shape.layers,
        n_head=shape.heads,
        n_embd=shape.width,
        n_positions=shape.tokens,
        vocab_size=shape.vocabulary,
        bos_token_id=0,
        eos_token_id=0,
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
        use_cache=False,
    )
    batches = _batches(shape, steps).to(device)

    def train(attention: str) -> Curve:
        torch.manual_seed(0)
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation=attention)
        return _train(model, batches, shape.learning_rate)

    with attnhub.use(backend) if backend else nullcontext():
        ours = train("attnhub")
    return Curves(ours, train("eager"))


def _batches(shape: Shape, steps: int) -> Tensor:
    """Tokens `[steps, batch, tokens]` from a small alphabet. Each row repeats a phrase, which rewards attending."""
    phrase, alphabet = 8, 16
    phrases = torch.randint(1, alphabet + 1, (steps, shape.batch, phrase), generator=torch.Generator().manual_seed(0))
    return phrases[..., torch.arange(shape.tokens) % phrase]


def _train(model: Any, batches: Tensor, learning_rate: float) -> Curve:
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
    losses, times = [], []
    for step, tokens in enumerate(batches):
        began = time.perf_counter()
        # A warm-up and clipping avoid loss spikes, which would magnify rounding into different curves.
        optimizer.param_groups[0]["lr"] = learning_rate * (step + 1) / len(batches)
        with torch.autocast(tokens.device.type, torch.bfloat16):
            logits = model(input_ids=tokens).logits
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten())
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # waits for the whole step
        times.append((time.perf_counter() - began) * 1e3)
    return Curve(losses, statistics.median(times))


def format_curves(curves: Curves, *, markdown: bool = False) -> str:
    ours, eager, gaps = curves.ours, curves.eager, curves.gaps
    lines = [
        [str(step), *(f"{number:.4f}" for number in numbers)]
        for step, numbers in enumerate(zip(ours.losses, eager.losses, gaps, strict=True), start=1)
    ]
    return (
        f"{render(['step', 'attnhub', 'eager', 'gap'], lines, labels=0, markdown=markdown)}\n\n"
        f"{'passed' if curves.passed else 'FAILED'}: largest gap {max(gaps):.4f} "
        f"(at most {LARGEST_GAP * eager.losses[0]:.4f}); loss {ours.losses[0]:.2f} to {ours.losses[-1]:.2f} "
        f"(must fall by {LEAST_FALL:.0%})\n"
        f"median step: attnhub {ours.step_ms:.1f} ms, eager {eager.step_ms:.1f} ms"
    )
