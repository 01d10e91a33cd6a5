"""A plugin of toy backends, each right but for one planted bug, and tests that the suite catches every one."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import attnhub
from attnhub.dispatch.registry import registry
from attnhub.plugin import Backend, Capabilities, Gradients
from attnhub.spec.host import Host
from attnhub_conformance import Nonconformance, reproduce
from attnhub_conformance.cases.faults import KNOWN

torch = pytest.importorskip("torch")

FEATURES = {"causal", "window", "align_start", "softcap", "lse", "lse_gradient", "deterministic"}
FP8 = torch.float8_e4m3fn


class Toy(Backend):
    api_version = 1

    def __init__(self, bug):
        self.name = self.bug = bug
        extra = {"grouped_heads"} if bug == "false_capability" else set()
        self.capabilities = [
            Capabilities(
                passes={"forward"} if bug == "forward_only" else {"forward", "backward"},
                frameworks={"torch"},
                dtypes={"float16", "bfloat16"},
                features=FEATURES | extra,
            )
        ]

    def attend(self, problem, q, k, v):
        if problem.group > 1:
            raise attnhub.UnsupportedError("grouped heads, after all")
        q, k, v = (x.float() if problem.layout == "bhsd" else x.float().transpose(1, 2) for x in (q, k, v))
        s = problem.scale * (q @ k.mT)
        if problem.softcap and self.bug != "no_softcap":
            s = problem.softcap * torch.tanh(s / problem.softcap)
        behind = torch.arange(problem.sq)[:, None] - torch.arange(problem.sk)
        left, right = (math.inf if side is None else side for side in problem.window or (None, None))
        keep = (behind <= left + (self.bug == "window_off_by_one")) & (-behind <= right)
        if self.bug == "dropped_last_key" and problem.sk % 64 == 1 and problem.sk > 1:
            keep[:, -1] = False
        s = s.masked_fill(~keep, -math.inf)
        w = torch.softmax(s, -1)
        out = w @ v
        if self.bug == "bf16_accumulation":
            out = torch.zeros_like(out).bfloat16()
            for key in range(problem.sk):
                out = (out + w[..., key, None] * v[..., key, None, :]).bfloat16()
        out = out if problem.layout == "bhsd" else out.transpose(1, 2)
        return out.to(getattr(torch, problem.dtype)), torch.logsumexp(s, -1)

    def forward(self, problem, config):
        def run(q, k, v, arrays):
            if self.bug == "crash" and problem.softcap:
                os.kill(os.getpid(), signal.SIGKILL)
            if self.bug == "hang":
                time.sleep(3600)
            out, lse = self.attend(problem, q, k, v)
            if self.bug == "unwritten_row":  # the row is right but for what the allocator left there
                out = out.clone()
                out[:, -1] += 0 * torch.empty_like(out[:, -1])
            if self.bug == "overwritten_input":
                k.detach().zero_()
            if self.bug == "changing_bits":
                self.runs = getattr(self, "runs", 0) + 1
                lse = torch.nextafter(lse, lse + self.runs % 2)
            return out, lse / math.log(2) if self.bug == "base_2_lse" else lse

        return run

    def backward(self, problem, config):
        def run(q, k, v, arrays, out, lse, dout, dlse):
            leaves = [x.detach().requires_grad_() for x in (q, k, v)]
            dlse = torch.zeros_like(lse) if dlse is None or self.bug == "dropped_dlse" else dlse
            with torch.enable_grad():
                return Gradients(*torch.autograd.grad(self.attend(problem, *leaves), leaves, (dout, dlse)))

        return run


class Fp8Toy(Backend):
    """It takes all the liberties that fp8's tolerance states, unless a bug takes more."""

    api_version = 1
    capabilities = (
        Capabilities(
            passes={"forward"},
            frameworks={"torch"},
            dtypes={"bfloat16", "float8_e4m3fn"},
            features={"causal", "align_end", "grouped_heads", "lse", "out_dtype", "scales", "fp8_cache"},
        ),
    )

    def __init__(self, bug):
        self.name = self.bug = bug

    def rounded(self, w):
        if self.bug == "weights_cast_straight":
            return w.to(FP8).float()
        tiles = [w] if self.bug == "weights_scaled_by_row" else w.split(128, -1)
        factors = [256 / tile.amax(-1, keepdim=True).clamp(min=1e-30) for tile in tiles]
        return torch.cat([(tile * x).to(FP8).float() / x for tile, x in zip(tiles, factors, strict=True)], -1)

    def forward(self, problem, config):
        def run(q, k, v, arrays):
            inner, outer = 1.0, 1.0
            if problem.scales and self.bug != "scales_ignored":
                at = Host(problem, lambda slot: arrays[slot].tolist(), np.arange(problem.b)[:, None])
                inner, outer = (torch.tensor(x).float() for x in at(problem.scales))
            q = q.to(FP8) if self.bug == "quantised_q" else q
            q, k, v = (x.float().repeat_interleave(problem.hq // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
            s = problem.scale * inner * (q @ k.mT)
            if problem.window:
                s.masked_fill_(torch.ones(s.shape[-2:]).tril(problem.sk - problem.sq) == 0, -math.inf)
            w = (s - s.amax(-1, keepdim=True)).exp()
            out = outer * (self.rounded(w) if "float8" in problem.dtype else w) @ v / w.sum(-1, keepdim=True)
            return out.transpose(1, 2).to(getattr(torch, problem.out_dtype)), s.logsumexp(-1)

        return run


# Each bug, with a case that must catch it and what that case must say.
PLANTED = {
    "dropped_last_key": ("plain.partial_last_tile", "out["),
    "window_off_by_one": ("window.picture", "out["),
    "no_softcap": ("softcap.float16", "out["),
    "base_2_lse": ("lse.is_a_natural_logarithm", "lse[0, 0, 0] is 3.33733"),
    "bf16_accumulation": ("plain.long_sums_keep_their_precision", "out["),
    "unwritten_row": ("causal.picture", "is nan"),
    "false_capability": ("heads.odd_group", "UnsupportedError"),
    "dropped_dlse": ("lse.has_a_gradient", "dq["),
    "overwritten_input": ("plain.inference", "though it is an input"),
    "changing_bits": ("deterministic.ungrouped", "on run 2"),
}
PLANTED_IN_FP8 = {
    "scales_ignored": "fp8.scales_apply_in_every_layout",
    "weights_cast_straight": KNOWN["fp8.long_sums_neither_drift_nor_underflow-2"].call.but(d=1),
    "weights_scaled_by_row": KNOWN["fp8.long_sums_neither_drift_nor_underflow-1"].call.but(d=1),
    "quantised_q": "fp8.cache_leaves_q_unquantised",
}


@attnhub.hookimpl
def attnhub_backends():
    return [Toy(bug) for bug in ("right", "forward_only", "crash", "hang", *PLANTED)]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Variables under which this file is an installed plugin."""
    site = tmp_path_factory.mktemp("site")
    (record := site / "toys-1.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: toys\nVersion: 1\n")
    (record / "entry_points.txt").write_text(f"[attnhub]\ntoys = {Path(__file__).stem}\n")
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(site), str(Path(__file__).parent), *sys.path])}


def conformance(environment, folder, backends, cases, *options):
    command = [sys.executable, "-m", "attnhub_conformance", "--framework=torch", "--device=cpu", "--jobs=1", *options]
    command += [f"--backend={name}" for name in backends] + [f"--case={name}" for name in cases]
    command += [f"--json={folder / 'r.json'}", f"--markdown={folder / 'r.md'}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (folder / "r.json").exists(), done.stderr
    outcomes = json.loads((folder / "r.json").read_text())["cases"]
    return done, {(outcome["backend"], outcome["case"]): outcome for outcome in outcomes}


@pytest.fixture(scope="module")
def planted(environment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    cases = [case for case, _ in PLANTED.values()]
    return (*conformance(environment, folder, ["right", "forward_only", *PLANTED], cases), folder)


@pytest.mark.parametrize("bug", PLANTED)
def test_planted_bug_is_caught(planted, bug):
    _, outcomes, _ = planted
    case, words = PLANTED[bug]
    assert outcomes[bug, case]["status"] == "failed"
    assert words in outcomes[bug, case]["message"]


def test_toy_without_a_bug_passes_what_it_declares_and_refuses_the_rest(planted):
    _, outcomes, _ = planted
    for case, _ in PLANTED.values():
        status = "refused" if case == "heads.odd_group" else "passed"
        assert outcomes["right", case]["status"] == outcomes["forward_only", case]["status"] == status
    assert outcomes["right", "softcap.float16"]["checked"] == ["dk", "dq", "dv", "lse", "out"]
    assert outcomes["forward_only", "softcap.float16"]["checked"] == ["lse", "out"]


def test_failures_reach_the_exit_status_and_every_report(planted):
    done, _, folder = planted
    assert done.returncode == 1
    assert done.stdout.splitlines()[-1].startswith("FAIL: ")
    assert len(done.stdout) < 12_000
    assert "--backend no_softcap --framework torch --device cpu --tier core -k softcap.float16" in done.stdout
    markdown = (folder / "r.md").read_text()
    assert all(f"    {bug}/torch {case}\n" in markdown for bug, (case, _) in PLANTED.items())


@pytest.mark.parametrize(("bug", "case"), PLANTED_IN_FP8.items(), ids=list(PLANTED_IN_FP8))
def test_planted_fp8_bug_is_caught_where_the_stated_liberties_pass(monkeypatch, bug, case):
    for name in (bug, "right_in_fp8"):
        monkeypatch.setitem(registry().backends, name, Fp8Toy(name))
    assert 0 < reproduce(case, "right_in_fp8", "torch", "cpu") < 1
    with pytest.raises(Nonconformance, match=r"out\["):
        reproduce(case, bug, "torch", "cpu")


def test_crash_costs_one_case(environment, tmp_path):
    done, outcomes = conformance(environment, tmp_path, ["crash", "right"], ["softcap.float16", "window.picture"])
    assert "signal 9" in outcomes.pop(("crash", "softcap.float16"))["message"]
    assert [outcome["status"] for outcome in outcomes.values()] == ["passed"] * 3
    assert done.returncode == 1


@pytest.mark.parametrize(("option", "status"), [("--timeout=1", "crashed"), ("--deadline=1", "unfinished")])
def test_hang_is_ended_and_is_no_pass(environment, tmp_path, option, status):
    done, outcomes = conformance(environment, tmp_path, ["hang"], ["window.picture"], option)
    assert outcomes["hang", "window.picture"]["status"] == status
    assert done.returncode == 1


def test_pytest_runs_the_same_selection(environment, tmp_path):
    options = "--backend right --backend base_2_lse --framework torch --device cpu -k window.picture"
    command = [sys.executable, "-m", "pytest", "-q", "--pyargs", "attnhub_conformance"]
    variables = environment | {"ATTNHUB_CONFORMANCE": options}
    done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "1 failed, 1 passed" in done.stdout
    assert "-k window.picture" in done.stdout
