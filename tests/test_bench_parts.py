"""The benchmark's cases, checker, masks, memory meter and tables."""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnhub
from attnhub_bench import main, timing, torch_private
from attnhub_bench.allocations import Unseen, extra_bytes
from attnhub_bench.cases import Case, UsageError, load_cases
from attnhub_bench.contenders import PEER_DEFAULTS, PEERS, mods
from attnhub_bench.contenders.blocks import block_list, classify_blocks, table_blocks
from attnhub_bench.contenders.layouts import on_bhsd, on_residues
from attnhub_bench.contenders.own import Attnhub
from attnhub_bench.contenders.unpadding import on_unpadded
from attnhub_bench.floor import floor_us
from attnhub_bench.growth import Growth
from attnhub_bench.inputs import make_inputs
from attnhub_bench.jobs import plan_jobs
from attnhub_bench.reference import WrongResult, check
from attnhub_bench.report import format_report
from attnhub_bench.results import Results, Row, describe_machine
from attnhub_bench.specs import make_spec

CASES = load_cases()


def dense_attention(inputs):
    """Attention under the mask that the peers are given, which the checker does not share."""
    case = inputs.case

    def kernel(q, k, v):
        k, v = (x.double().repeat_interleave(case.hq // case.hk, 1) for x in (k, v))
        s = q.double() @ k.mT / math.sqrt(case.d)
        if case.softcap:
            s = case.softcap * torch.tanh(s / case.softcap)
        if case.alibi:
            s = s - inputs.slopes[:, None, None] * (torch.arange(case.sq)[:, None] - torch.arange(case.sk)).abs()
        if case.bias:
            s = s + inputs.bias
        weights = s.exp() * mods.evaluate(mods.row_mask(inputs), inputs, 0, case.sq)
        rest = inputs.sinks.exp()[:, None, None] if case.sinks else 1e-100
        return (weights / (weights.sum(-1, keepdim=True) + rest) @ v).to(q.dtype)

    return on_bhsd(inputs, kernel)


def tiny_results(name, **changes):
    inputs = make_inputs(CASES[name].tiny(), "cpu", train=CASES[name].train)
    return inputs, list(inputs.step(dense_attention(replace(inputs, case=replace(inputs.case, **changes))))())


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not (case.mixed or case.scaled)])
def test_checker_agrees_with_the_peers_mask(name):
    inputs, results = tiny_results(name)
    errors = check(inputs, results)
    assert len(errors) == len(results)
    assert max(errors.values()) < 4e-3


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("variant.gemma2", {"softcap": 0.0}),
        ("variant.gpt-oss", {"sinks": False}),
        ("variant.gpt-oss", {"window": 16}),
        ("variant.alibi-4k", {"alibi": False}),
        ("variant.packed-sft", {"mask": "none"}),
        ("variant.pair-bias", {"bias": False}),
        ("masked.prefix-lm", {"prefix": 23}),
        ("masked.dilated", {"dilation": 2}),
        ("masked.left-padded", {"mask": "causal"}),
        ("masked.nsa-selected", {"mask": "causal"}),
        ("decode.speculative", {"mask": "none"}),
    ],
)
def test_checker_catches_a_slightly_different_function(name, change):
    inputs = make_inputs(CASES[name].tiny(), "cpu")
    out = dense_attention(replace(inputs, case=replace(inputs.case, **change)))()
    with pytest.raises(WrongResult, match="out is off"):
        check(inputs, [out])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mixed.batch", lambda inputs: {"kv_lengths": inputs.kv_lengths - torch.tensor([0, 1, 0, 0])}),
        ("mixed.batch", lambda inputs: {"page_table": inputs.page_table.roll(1, 0)}),
        ("fp8.full-8k", lambda inputs: {"q_scale": inputs.q_scale * 1.2}),
        ("fp8.paged-ragged", lambda inputs: {"v_scale": inputs.v_scale.flip(0)}),
    ],
)
def test_checker_reads_pages_and_scales(name, change):
    inputs = make_inputs(CASES[name].tiny(), "cpu")
    check(inputs, [attnhub.attention(make_spec(inputs), inputs.q, inputs.k, inputs.v)])
    with pytest.raises(WrongResult, match="out is off"):
        check(inputs, [attnhub.attention(make_spec(replace(inputs, **change(inputs))), inputs.q, inputs.k, inputs.v)])


def test_a_mixed_batch_is_its_two_halves():
    whole, prefills, decodes = (CASES[f"mixed.{name}"] for name in ("batch", "prefills", "decodes"))
    assert whole.sequence_lengths() == prefills.sequence_lengths() + decodes.sequence_lengths()
    assert whole.query_lengths() == prefills.query_lengths() + decodes.query_lengths()


def test_floors_count_products_and_bytes():
    floors = {"dense.llama-8k": 1375, "fp8.full-8k": 687, "decode.paged-ragged": 253, "fp8.batch-4k": 179}
    assert {name: round(floor_us(CASES[name])) for name in floors} == floors


@pytest.mark.parametrize(("index", "name"), list(enumerate(["out", "dq", "dk", "dv", "dsinks"])))
@pytest.mark.parametrize("factor", [1.1, math.nan])
def test_checker_names_the_wrong_result(index, name, factor):
    inputs, results = tiny_results("variant.gpt-oss")
    results[index] = results[index] * factor
    with pytest.raises(WrongResult, match=f"^{name} "):
        check(inputs, results)


@pytest.mark.parametrize("name", ["short.packed-queries", "masked.neighborhood", "decode.paged-ragged"])
def test_block_lists_sort_every_block(name, monkeypatch):
    monkeypatch.setattr("attnhub_bench.contenders.blocks.CHUNK_ENTRIES", 1)
    inputs = make_inputs(CASES[name].tiny(), "cpu")
    keep = mods.row_mask(inputs)
    dense = mods.evaluate(keep, inputs, 0, inputs.case.sq)
    partial, full = classify_blocks(keep, inputs, 4, 8)
    counts, columns = block_list(partial)
    for b, row in itertools.product(range(len(dense)), range(partial.shape[2])):
        blocks = dense[b, 0, 4 * row : 4 * row + 4].split(8, -1)
        assert full[b, 0, row].tolist() == [bool(block.all()) for block in blocks]
        listed = columns[b, 0, row, : counts[b, 0, row]].tolist()
        assert listed == [n for n, block in enumerate(blocks) if block.any() and not block.all()]


@pytest.mark.parametrize("name", ["masked.left-padded", "masked.nsa-selected"])
@pytest.mark.parametrize("size", [(8, 8), (16, 16)])
def test_blocks_from_a_table_are_those_of_the_whole_mask(name, size):
    inputs = make_inputs(CASES[name].tiny(), "cpu")
    case = inputs.case
    dense = mods.evaluate(mods.row_mask(inputs), inputs, 0, case.sq)[:, :: case.hq // case.hk]
    blocks = dense.unflatten(3, (-1, size[1])).unflatten(2, (-1, size[0]))
    partial, full = table_blocks(case, mods.key_table(inputs), *size, each_head=True)
    assert torch.equal(full, blocks.all(dim=(3, 5)))
    assert torch.equal(partial, blocks.any(dim=(3, 5)) & ~full)


def test_selection_holds_the_first_and_local_blocks_and_no_later_one():
    inputs = make_inputs(CASES["masked.nsa-selected"].tiny(), "cpu")
    for i, listed in enumerate(inputs.selection[0, 1].tolist()):
        own, blocks = i // inputs.case.block, set(listed) - {-1}
        assert {0, max(own - 1, 0), own} <= blocks <= set(range(own + 1))
        assert len(blocks) == min(own + 1, inputs.case.blocks) == len(listed) - listed.count(-1)


def windowed(q, k, v, window):
    distance = torch.arange(q.shape[-3])[:, None] - torch.arange(q.shape[-3])
    heads_first = (x.transpose(-3, -2).float() for x in (q, k, v))
    keep = (distance >= 0) & (distance <= window)
    return scaled_dot_product_attention(*heads_first, keep, enable_gqa=True).transpose(-3, -2).to(q.dtype)


def test_unpadding_and_residues_compute_their_cases():
    def packed(q, k, v, cu_seqlens):
        parts = zip(*(x.split(cu_seqlens.diff().tolist()) for x in (q, k, v)), strict=True)
        return torch.cat([windowed(*part, len(q)) for part in parts])

    padded = make_inputs(CASES["masked.left-padded"].tiny(), "cpu", train=True)
    with torch.compiler.set_stance("force_eager"):
        assert max(check(padded, padded.step(on_unpadded(padded, packed))()).values()) < 4e-3
    dilated = make_inputs(CASES["masked.dilated"].tiny(), "cpu", train=True)
    attend = on_residues(dilated, lambda *qkv: windowed(*qkv, dilated.case.window // dilated.case.dilation))
    assert max(check(dilated, dilated.step(attend)()).values()) < 4e-3


def test_lengths_fill_ragged_cases_and_bound_paged_ones():
    for case in CASES.values():
        lengths = case.sequence_lengths()
        assert min(lengths) >= 1
        assert sum(lengths) == case.sq if case.ragged else len(lengths) == case.b and max(lengths) <= case.sk


def test_inconsistent_case_is_refused():
    with pytest.raises(UsageError, match="hk = 3 does not divide hq = 4"):
        Case.of("odd", sq=8, hq=4, hk=3, d=16)


def test_extra_memory_counts_scratch_and_not_results():
    def step():
        first = torch.ones(1 << 18).sum()
        return (torch.ones(1 << 16) * first,)

    assert extra_bytes(step, "cpu") == pytest.approx((1 << 20) - (1 << 18), abs=64)


def test_memory_that_an_earlier_step_left_does_not_offset_this_ones():
    kept = []

    def step():
        kept.clear()
        kept.append(torch.ones(1 << 18))
        return (torch.ones(16),)

    assert [extra_bytes(step, "cpu") for _ in range(2)] == pytest.approx([1 << 20] * 2, abs=64)


def test_memory_that_the_profiler_missed_is_not_called_zero(monkeypatch, capsys):
    with pytest.raises(Unseen):
        extra_bytes(lambda: (torch.ones(1 << 10).sum(), torch.frombuffer(bytearray(8), dtype=torch.uint8)), "cpu")
    monkeypatch.setattr(torch_private, "allocation_changes", lambda profile: [])
    assert main(["memory", "--device", "cpu", "--tokens", "8", "16"]) == 1
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()[2:]] == ["unseen"] * 8


def test_score_function_scales_in_float32_whatever_dtype_it_is_traced_in():
    inputs = make_inputs(CASES["fp8.full-8k"].tiny(), "cpu")
    score = mods.score_mod(inputs)(torch.tensor(256.0).to(inputs.q.dtype), 0, 1, 0, 0)
    torch.testing.assert_close(score, 256 * inputs.q_scale[1] * inputs.k_scale[1])


@pytest.mark.parametrize(("sizes", "verdict"), [([1 << 20, 10 << 20], "linear"), ([1 << 20, 100 << 20], "superlinear")])
def test_quadratic_memory_is_told_from_linear(sizes, verdict):
    assert Growth("triton", "causal", "train", (8192, 81920), sizes).verdict == verdict


def test_attnhub_starts_first_then_long_compiles_and_alternatives_last():
    contenders = [PEERS["cudnn"], PEERS["flex"], Attnhub("triton")]
    jobs = sorted(plan_jobs([CASES["short.swin-49"]], ["train"], contenders), key=lambda job: job.urgency, reverse=True)
    assert [job.contender.name for job in jobs] == ["triton", "flex", "cudnn", "flex"]


def test_report_divides_the_fastest_correct_peer_by_attnhub():
    def row(contender, device_us, status="ok"):
        names = {"case": "a.b", "pass_": "train", "contender": contender, "variant": "default"}
        return Row(**names, own=contender == "triton", status=status, note="dq is off", device_us=device_us)

    rows = [row("triton", 100), row("fa2", 400), row("fa4", None, "wrong"), row("flex", 300), row("flex", 250)]
    lines = format_report(Results(describe_machine("cpu"), rows)).splitlines()
    assert ["a.b", "train", "100", "400", "wrong", "250", "2.50", "2.50", "4.00"] in [line.split() for line in lines]
    assert lines[-1] == "fa4 (default) a.b train: wrong: dq is off"


def test_report_rates_each_of_attnhubs_contenders_and_shows_the_floor_and_the_choice():
    times = {"cute": 50, "own": 40, "flex": 100}
    names = {"case": "a.b", "pass_": "forward", "variant": "default", "status": "ok", "floor_us": 30, "ran": "triton"}
    rows = [Row(**names, contender=name, own=name != "flex", device_us=time) for name, time in times.items()]
    text = " ".join(format_report(Results(describe_machine("cpu") | {"name": "H100"}, rows)).split())
    assert "flex floor best/own best/cute flex/own own ran" in text
    assert "100 30.0 2.50 2.00 2.50 triton" in text


def test_whole_suite_fits_a_screen():
    contenders = [Attnhub("triton"), *(PEERS[name] for name in PEER_DEFAULTS["cuda"])]
    planned = plan_jobs(CASES.values(), ["forward", "train"], contenders).values()
    rows = [replace(row, status="ok", device_us=12345.6) if row.status == "unfinished" else row for row in planned]
    lines = format_report(Results(describe_machine("cpu"), rows)).splitlines()
    assert len(lines) <= len({(row.case, row.pass_) for row in rows}) + 10
    assert max(map(len, lines)) <= 120


@pytest.mark.parametrize(("busy_until", "alone", "ends"), [(0, True, 0.005), (0.3, True, 0.305), (9, False, 1)])
def test_a_job_waits_until_a_neighbours_kernels_end(busy_until, alone, ends, monkeypatch):
    clock = [0.0]

    def synchronize():  # The neighbour holds the GPU for the second half of every 4 ms.
        theirs = clock[0] < busy_until and clock[0] % 0.004 >= 0.002
        clock[0] += 0.002 if theirs else 0.00002

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(torch_private, "spin", lambda cycles: None)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    assert timing.alone_within(1) == alone
    assert clock[0] == pytest.approx(ends, abs=0.003)


def test_private_torch_names_are_where_they_were():
    with torch_private.approximate_tanh(), torch_private.flex_backward_tile(64, 64, 3, 4):
        from torch._inductor.virtualized import V

        assert [config.block_n1 for config in V.choices.get_flex_attention_bwd_configs(64, torch.bfloat16)] == [64]
    assert callable(torch.cuda._sleep)
    q, cu_seqlens = torch.empty(8, 2, 16, device="meta"), torch.empty(3, dtype=torch.int32, device="meta")
    assert torch_private.flash_attention(q, q, q, cu_seqlens, 4, 4, True, 2).shape == q.shape


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nothing.*", "no case matches 'nothing.*'"),
        ("-c fa9", "no contender is named 'fa9'"),
        ("-c flex --device cpu", "flex needs a CUDA GPU"),
        ("decode.* --pass train", "none of these cases has a train pass"),
        ("--seed 3", "--seed needs --draw"),
        ("--draw 2 short.*", "The cases are drawn.0.none-"),
        ("--deadline 0", "must be positive"),
        ("--json no/such/folder.json", "existing folder"),
        ("report no-such-file.json", "is not a benchmark's JSON file"),
        ("report run.json --plot no/such/folder.svg", "existing folder"),
        ("report run.json --plot speed.txt", "must end in .svg or .png"),
        ("report run.json --plot speed.svg --metric host", "draws device times"),
        ("memory --tokens 9 3", "shorter length first"),
        ("train --backend fa9", "no backend is named 'fa9'"),
    ],
)
def test_bad_command_names_its_cause(words, message, capsys):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err
