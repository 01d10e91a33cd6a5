"""The benchmark's random calls."""

from dataclasses import replace

import pytest

from attnhub_bench import drawn, main
from attnhub_bench.cases import DTYPES, MASKS, STORAGES, Case, UsageError
from attnhub_bench.contenders import PEERS, fa4
from attnhub_bench.contenders.base import Refused
from attnhub_bench.inputs import make_inputs
from attnhub_bench.results import Results

MANY = list(drawn.draw_cases(1000, 0).values())


def test_a_case_depends_only_on_its_number_and_seed():
    assert list(drawn.draw_cases(20, 0).values()) == MANY[:20]
    assert not set(drawn.draw_cases(20, 1).values()) & set(MANY)


def test_draws_span_the_sizes_and_features():
    spans = {"b": (1, 4096), "sq": (1, 2**17), "sk": (1, 2**17), "d": (32, 256)}
    for name, span in spans.items():
        sizes = [getattr(case, name) for case in MANY]
        assert (min(sizes), max(sizes)) == span
    assert {1, 7, 16} <= {case.hq // case.hk for case in MANY} <= set(range(1, 17))
    assert any(case.sq % 2 and case.sq > 1000 for case in MANY)
    for name, values in {"mask": MASKS, "dtype": DTYPES, "storage": STORAGES}.items():
        assert {getattr(case, name) for case in MANY} == set(values)
    for flag in ("packed", "page", "prefills", "softcap", "sinks", "alibi", "bias", "fp8_cache", "latent", "train"):
        assert any(getattr(case, flag) for case in MANY), flag


def test_draws_are_bounded():
    for case in MANY:
        queries, keys = case.query_lengths(), case.sequence_lengths()
        assert 2 * case.d * max(sum(queries) * case.hq, sum(keys) * case.hk) <= drawn.MOST_BYTES
        scores = sum(sq * min(sk, case.window or sk) for sq, sk in zip(queries, keys, strict=True))
        assert 2 * scores * case.hq * (case.d + case.dv) <= drawn.MOST_FLOPS


def test_storage_changes_strides_and_no_value():
    case = Case.of("small", b=2, sq=5, hq=4, hk=2, d=8)
    plain, heads_first, fused = (make_inputs(replace(case, storage=one), "cpu", train=True) for one in STORAGES)
    for name in ("q", "k", "v", "dout"):
        assert getattr(plain, name).equal(getattr(heads_first, name))
        assert getattr(plain, name).equal(getattr(fused, name))
        assert getattr(heads_first, name).transpose(1, 2).is_contiguous()
    assert [(x.storage_offset(), x.stride(1)) for x in fused.leaves.values()] == [(0, 64), (32, 64), (48, 64)]
    with pytest.raises(UsageError, match="cannot have the storage 'fused'"):
        replace(case, sk=6, storage="fused")


DILATED = {"mask": "dilated", "window": 31, "dilation": 4}


@pytest.mark.parametrize(
    ("peer", "fields", "variant"),
    [
        ("fa2", {"dtype": "float32"}, "default"),
        ("fa2", {**DILATED, "dilation": 3}, "default"),
        ("fa2", {**DILATED, "dv": 32}, "default"),
        ("fa4", {"dtype": "float32"}, "default"),
        ("fa4", {**DILATED, "storage": "fused"}, "residues"),
        ("flex", {"mask": "selected", "block": 64, "hq": 7, "hk": 1}, "folded-16"),
        ("flex", {"page": 16, "lengths": (9, 1), "storage": "bhsd"}, "default"),
        ("memeff", {"bias": True, "hk": 1}, "default"),
        ("sdpa", {"mask": "causal", "sq": 2**14, "sk": 2**17}, "default"),
        ("jax:xla", {"storage": "bhsd"}, "default"),
    ],
)
def test_peer_declines_what_it_cannot_express(peer, fields, variant, monkeypatch):
    monkeypatch.setattr(fa4.metadata, "version", lambda name: "4")
    case = Case.of("odd", **{"sq": 128, "hq": 4, "d": 64} | fields)
    try:
        PEERS[peer].require(case)
        assert variant not in PEERS[peer].variants(case)
    except Refused as refusal:
        assert refusal.status == "unsupported"


def test_drawn_run_checks_every_kind_and_ends_with_the_slow_cases(tmp_path, capsys):
    path = tmp_path / "run.json"
    assert main(["--draw", "34", "--seed", "1", "--device", "cpu", "--repeats", "1", "--json", str(path)]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("portable is under 0.9x the best peer on ")
    rows = Results.load(path).rows
    assert {row.case for row in rows} == set(drawn.draw_cases(34, 1))
    assert {(row.own, row.status) for row in rows} == {(True, "ok"), (False, "ok"), (False, "unsupported")}
