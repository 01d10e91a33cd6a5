"""Whole training steps of transformers' models, with attnhub and with each stock attention that they have."""

from __future__ import annotations

import copy
import gc
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from attnhub_bench.cases import Case
from attnhub_bench.models import MODELS, STOCK, Model, load_transformers
from attnhub_bench.tables import render
from attnhub_bench.timing import host_time

OURS = "attnhub"
LARGEST_GAP = 0.05  # between two attentions' first gradients, as a share of their norm
_SAMPLE = 4096  # entries of each weight's gradient that are compared


class Trainer:
    """One model with one attention, in bfloat16 on a GPU. The weights and the batch depend on the model alone."""

    def __init__(self, model: Model, attention: str, device: str) -> None:
        transformers = load_transformers()
        config = transformers.AutoConfig.for_model(model.kind, **copy.deepcopy(model.config))
        auto = transformers.AutoModelForCausalLM if model.tokens else transformers.AutoModelForImageClassification
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        torch.manual_seed(0)
        with torch.device(device):
            self._network = auto.from_config(config, attn_implementation=attention, dtype=dtype).train()
            self._batch = _batch(model, dtype, device)
        self._optimizer = torch.optim.AdamW(self._network.parameters(), lr=1e-5, fused=True)

    def gradients(self) -> list[float]:
        """A sample of them, before any step. It also compiles whatever the attention compiles."""
        with _every_expert(self._network):
            self._network(**self._batch).loss.backward()
        found = [weight.grad.flatten() for weight in self._network.parameters() if weight.grad is not None]
        sample: list[float] = torch.cat([x[:: math.ceil(len(x) / _SAMPLE)] for x in found]).tolist()
        self._optimizer.zero_grad()
        return sample

    def step(self) -> None:
        loss = self._network(**self._batch).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        if loss.is_cuda:
            torch.cuda.synchronize()

    def step_ms(self, repeats: int) -> float:
        return host_time(self.step, repeats).median_us / 1e3


@contextmanager
def _every_expert(network: torch.nn.Module) -> Iterator[None]:
    """Rounding decides where a near-tied token is routed, and the 2% that change experts move the gradients by 8%."""
    routers: list[Any] = [module for name, module in network.named_modules() if name.endswith(".router")]
    chosen = [router.top_k for router in routers]
    for router in routers:
        router.top_k = router.num_experts
    try:
        yield
    finally:
        for router, top_k in zip(routers, chosen, strict=True):
            router.top_k = top_k


def _batch(model: Model, dtype: torch.dtype, device: str) -> dict[str, Any]:
    if not model.tokens:
        side = model.config["image_size"]
        return {
            "pixel_values": torch.randn(model.batch, 3, side, side, dtype=dtype),
            "labels": torch.arange(model.batch) % 2,
        }
    ids = torch.randint(2, model.config["vocab_size"], (model.batch, model.tokens))
    batch: dict[str, Any] = {"input_ids": ids, "labels": ids}
    if model.packed:  # as DataCollatorWithFlattening(return_flash_attn_kwargs=True) gives them
        documents = Case.of("documents", sq=model.tokens, hq=1, d=1, packed=True, lengths=(model.tokens // 20, 1.0))
        lengths = documents.sequence_lengths()
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
        batch["position_ids"] = torch.cat([torch.arange(length) for length in lengths])[None]
        for side in "qk":
            batch |= {f"cu_seq_lens_{side}": offsets.clone(), f"max_length_{side}": max(lengths)}
    return batch


class StepRow(NamedTuple):
    model: str
    attention: str
    milliseconds: float | None
    gradients: Sequence[float] = ()
    failure: str = ""


def measure_steps(name: str, device: str, repeats: int, *, tiny: bool) -> Iterator[StepRow]:
    """One model's rows, attnhub's first."""
    model = MODELS[name].tiny() if tiny else MODELS[name]
    for attention in (OURS, *(one for one in model.stock if device == "cuda" or one in ("sdpa", "eager"))):
        yield _measure(name, model, attention, device, repeats)
        gc.collect()


def _measure(name: str, model: Model, attention: str, device: str, repeats: int) -> StepRow:
    try:
        trainer = Trainer(model, attention, device)
        gradients = trainer.gradients()
        return StepRow(name, attention, trainer.step_ms(repeats), gradients)
    except Exception as error:
        if attention == OURS:
            raise
        return StepRow(
            name, attention, None, failure="absent" if isinstance(error, ImportError) else type(error).__name__
        )


def _gap(row: StepRow, ours: StepRow) -> float:
    return math.dist(row.gradients, ours.gradients) / math.hypot(*row.gradients)


def agree(rows: Sequence[StepRow]) -> bool:
    return all(_gap(row, rows[0]) <= LARGEST_GAP for row in rows if not row.failure)


def format_steps(rows: Sequence[StepRow], *, header: bool, markdown: bool = False) -> str:
    """One model's part of a table, whose labels' columns are wide enough for every model."""
    ours = rows[0]

    def numbers(row: StepRow) -> list[str]:
        if row.milliseconds is None or ours.milliseconds is None:
            return [row.failure, "", ""]
        compared = (
            ["", ""] if row is ours else [f"{row.milliseconds / ours.milliseconds:.2f}", f"{_gap(row, ours):.3f}"]
        )
        return [f"{row.milliseconds:.1f}", *compared]

    labels = ["model".ljust(max(map(len, MODELS))), "attention".ljust(max(map(len, STOCK)))]
    lines = [[row.model, row.attention, *numbers(row)] for row in rows]
    table = render([*labels, "step ms", "over attnhub", "gradient gap"], lines, labels=2, markdown=markdown)
    return table if header else table.split("\n", 2)[2]
