"""Serves pretrained GPT-2 by continuous batching over a paged cache, and checks it against plain greedy decoding.

Requests arrive and finish at different steps. In each step, chunks of prompts and single new tokens share one packed
attention call a layer. Needs no GPU, and uses one if there is one. The first run downloads the model, about 550 MB.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

import attnhub
from attnhub import Paged, Spec, masks

PAGES, PAGE_SIZE = 8, 8  # too few for all requests at once
CHUNK = 8  # of a prompt's tokens, the most that one step takes
ARRIVALS = [  # the step, the prompt, and how many tokens to write
    (0, "The capital of France is", 8),
    (0, "Alice was beginning to get very tired of sitting by her sister on the bank, and of having nothing", 4),
    (2, "One, two, three, four, five, six,", 6),
    (3, "In the beginning of the nineteenth century, the steam engine", 5),
]


@dataclass
class Request:
    arrives: int
    tokens: list[int]  # the prompt, and then what has been written
    length: int  # at which it is finished
    cached: int = 0  # tokens whose keys and values are in its pages
    pages: list[int] = field(default_factory=list)

    @property
    def chunk(self) -> range:
        """The positions that its next step takes."""
        return range(self.cached, min(self.cached + CHUNK, len(self.tokens)))


class Engine:
    def __init__(self, model: Any) -> None:
        self.model, config = model, model.config
        self.heads = config.n_head, config.n_embd // config.n_head
        self.width = math.ceil(config.n_positions / PAGE_SIZE)  # of the page table
        # Slots that were never written may hold anything.
        self.cache = torch.full((config.n_layer, 2, PAGES, PAGE_SIZE, *self.heads), math.nan, device=model.device)
        # Checks and compiles ahead. Steps may then have any number of sequences and tokens.
        q = self.cache.new_empty(1, 3, *self.heads)[:, 0]
        self.attend = attnhub.plan(self.spec([Request(0, [0], 1, pages=[0])]), q, *self.cache[0])

    def ints(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.model.device)

    def spec(self, batch: list[Request]) -> Spec:
        table = self.ints([one.pages + [-1] * (self.width - len(one.pages)) for one in batch])
        kv_lengths = self.ints([one.chunk.stop for one in batch])
        cu_seqlens = self.ints([0, *itertools.accumulate(len(one.chunk) for one in batch)])
        return Spec(layout=Paged(table, kv_lengths, cu_seqlens), mask=masks.causal())

    def step(self, batch: list[Request]) -> list[int]:
        """Caches each request's chunk, and gives the likeliest token after it."""
        spec, gpt = self.spec(batch), self.model.transformer
        rows = [(one.tokens[n], n, one.pages[n // PAGE_SIZE], n % PAGE_SIZE) for one in batch for n in one.chunk]
        ids, positions, pages, slots = self.ints(rows).T
        x = gpt.wte(ids) + gpt.wpe(positions)
        for block, (keys, values) in zip(gpt.h, self.cache, strict=True):
            q, k, v = block.attn.c_attn(block.ln_1(x)).view(len(x), 3, *self.heads).unbind(1)
            keys[pages, slots], values[pages, slots] = k, v
            x = x + block.attn.c_proj(self.attend(spec, q, keys, values).flatten(1))
            x = x + block.mlp(block.ln_2(x))
        ends = self.ints([*itertools.accumulate(len(one.chunk) for one in batch)])
        return list(self.model.lm_head(gpt.ln_f(x[ends - 1])).argmax(-1).tolist())


@torch.no_grad()
def serve(model: Any, requests: list[Request]) -> None:
    """A request waits until the pool has pages for its whole length, so none ever has to be evicted."""
    if max(one.length for one in requests) > PAGES * PAGE_SIZE:
        raise ValueError(f"A request is longer than the whole cache, {PAGES * PAGE_SIZE} tokens.")
    engine, waiting, free = Engine(model), deque(requests), list(range(PAGES))
    batch: list[Request] = []
    for step in itertools.count():
        while waiting and waiting[0].arrives <= step and waiting[0].length <= len(free) * PAGE_SIZE:
            batch.append(new := waiting.popleft())
            new.pages = [free.pop() for _ in range(math.ceil(new.length / PAGE_SIZE))]
        if not batch and not waiting:
            return
        print(f"step {step:2}: {len(free)} free pages, queries {[len(one.chunk) for one in batch]}")
        for one, token in zip(batch, engine.step(batch) if batch else [], strict=True):
            one.cached = one.chunk.stop
            if one.cached == len(one.tokens):
                one.tokens.append(token)
            if len(one.tokens) == one.length:
                free += one.pages
        batch = [one for one in batch if len(one.tokens) < one.length]


def main() -> None:
    name, device = "openai-community/gpt2", "cuda" if torch.cuda.is_available() else "cpu"
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        model: Any = transformers.GPT2LMHeadModel.from_pretrained(name, dtype=torch.float32)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        sys.exit(f"Cannot load {name}: {error}")
    prompts = [(step, tokenizer(text).input_ids, count) for step, text, count in ARRIVALS]
    requests = [Request(step, [*ids], len(ids) + count) for step, ids, count in prompts]
    serve(model.to(device), requests)

    for request, (_, ids, count) in zip(requests, prompts, strict=True):
        print(f"{tokenizer.decode(ids)!a} -> {tokenizer.decode(request.tokens[len(ids) :])!a}")
        alone = model.generate(torch.tensor([ids], device=device), max_new_tokens=count, do_sample=False)
        if request.tokens != alone[0].tolist():
            sys.exit(f"Plain greedy decoding writes {tokenizer.decode(alone[0, len(ids) :])!a}.")
    print("Every request got the tokens of plain greedy decoding.")


if __name__ == "__main__":
    main()
