"""Ring and all-to-all attention, on four gloo processes and on simulated JAX devices."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import parallel_calls
import pytest
import torch
from jax import P
from parallel_calls import IDS, KEEP, METHODS, RANKS, SPECS, TOKENS, arrays, in_torch, loss

import attnhub
from attnhub import Dense, Dropout, Spec, SpecError, UnsupportedError, masks
from attnhub.integrations import context_parallel as cp
from attnhub.integrations.context_parallel.schedule import plan

pytestmark = pytest.mark.usefixtures("quick_compiles")
SPLIT = P(None, "tokens")


def test_four_gloo_processes_match_one_and_compute_while_they_send(tmp_path):
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    command = [sys.executable, parallel_calls.__file__, tmp_path / "store"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    events = {tuple(line.split()[:2]): line.split()[-1] for line in result.stdout.splitlines() if line.strip()}
    for rank in map(str, range(RANKS)):
        # Every rank has the same blocks to compute. In the backward pass, dk and dv travel during the next step.
        assert events["zigzag", rank] == "ScccW" + "SccW" * 2 + "cc" + "ScccW" + "SSccWW" * 2 + "SccW" + "SW"
        assert events["all_to_all", rank] == "SSSSWWWcSSWcSSWWWW" + "SSSSWWcSWWcSSSWWWW"


def sharded(function, ranks=RANKS, in_specs=SPLIT, out_specs=SPLIT):
    mesh = jax.make_mesh((ranks,), ("tokens",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)


@pytest.mark.parametrize(
    ("method", "name"),
    [("zigzag", "causal"), ("contiguous", "prefix"), ("all_to_all", "documents")],
)
def test_shard_map_matches_one_device(method, name):
    def local(floats):
        attend = functools.partial(METHODS[method], group="tokens")
        total, results = loss(attend, name, floats | {"ids": IDS, "keep": KEEP})
        return jax.lax.psum(total, "tokens"), results

    def reordered(function, results):
        return {name: function(x, RANKS) if method == "zigzag" and x.ndim > 1 else x for name, x in results.items()}

    @jax.jit
    def results(floats):
        in_specs = {name: P() if name == "sinks" else SPLIT for name in floats}
        function = sharded(local, in_specs=(in_specs,), out_specs=(P(), SPLIT))
        gradients, (out, lse) = jax.grad(function, has_aux=True)(reordered(cp.zigzag, floats))
        return reordered(cp.unzigzag, gradients | {"out": out, "lse": lse})

    got = {name: torch.tensor(np.asarray(x)) for name, x in results(arrays()).items()}
    torch.testing.assert_close(got, in_torch(attnhub.attention, name, arrays()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("method", ["zigzag", "all_to_all"])
def test_what_is_kept_for_the_backward_pass_is_one_ranks_share(method):
    def kept_bytes(x):
        _, pull_back = jax.vjp(lambda x: METHODS[method](Spec(mask=masks.causal()), x, x, x, "tokens"), x)
        sizes.append(sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pull_back)))
        return x

    sizes = []
    for ranks in (2, 4):
        jax.eval_shape(sharded(kept_bytes, ranks), jax.ShapeDtypeStruct((1, 64, 4, 8), jnp.float32))
    assert sizes[0] == 2 * sizes[1]


@pytest.mark.parametrize("order", ["zigzag", "contiguous"])
@pytest.mark.parametrize("name", ["window", "both_sides", "prefix"])
def test_a_block_is_skipped_only_if_it_is_hidden(order, name):
    spec = SPECS[name]({"keep": np.ones(TOKENS, bool), "ids": IDS[0], "sinks": None})
    x = torch.eye(TOKENS)[None, :, None]
    seen = attnhub.attention(spec.with_arrays(map(torch.tensor, spec.arrays)), 0 * x, x, x)[0, :, 0] > 0
    made = plan(spec, order, RANKS, TOKENS // RANKS)
    for pair in (pair for step in made.steps for pair in step.pairs):
        for block, p, r in zip(pair.blocks, pair.q_starts, pair.kv_starts, strict=True):
            if block is not None:
                assert block.mask is not None or seen[p : p + made.size, r : r + made.size].all()
                seen[p : p + made.size, r : r + made.size] = False
    assert not seen.any()


def test_a_short_window_visits_only_the_neighbours():
    spec = Spec(mask=masks.sliding_window(100))
    assert [step.before for step in plan(spec, "zigzag", 16, 512).steps] == [0, 1, 14]
    assert [step.before for step in plan(spec, "contiguous", 16, 512).steps] == [0, 1]


def test_a_causal_ring_of_any_size_is_three_steps():
    assert [step.turns for step in plan(Spec(mask=masks.causal()), "zigzag", 64, 512).steps] == [1, 62, 1]


def test_zigzag_pairs_early_chunks_with_late_ones():
    dealt = cp.zigzag(torch.arange(12), 3, 0)
    assert dealt.tolist() == [0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7]
    assert cp.unzigzag(dealt, 3, -1).tolist() == list(range(12))
    with pytest.raises(SpecError, match="multiple of 2"):
        cp.zigzag(torch.arange(9), 3, 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: cp.ring_attention(Spec(), x, x, x, "rows"), SpecError, "enclosing shard_map"),
        (lambda x: cp.ring_attention(Spec(), x, x[:, :2], x[:, :2], "tokens"), SpecError, "the same tokens"),
        (lambda x: cp.ring_attention(Spec(), *[x[:, :3]] * 3, "tokens"), SpecError, "even number"),
        (lambda x: cp.all_to_all_attention(Spec(), x, x, x, "tokens"), SpecError, "4 ranks do not divide"),
        (
            lambda x: cp.ring_attention(Spec(mask=masks.segments(IDS[0, :4])), x, x, x, "tokens"),
            SpecError,
            r"whole sequence, of 4 x 4 tokens: segments' ids has shape \[4\]",
        ),
        (
            lambda x: cp.ring_attention(
                Spec(layout=Dense(lengths=IDS[0, :1]), mask=masks.compressed(), dropout=Dropout(0.5, 1)),
                *(x, x, x, "tokens"),
            ),
            UnsupportedError,
            "dropout, Packed or lengths .*, masks.compressed",
        ),
        (
            lambda x: jax.vjp(
                lambda keep: cp.ring_attention(Spec(mask=masks.key_padding(keep)), x, x, x, "tokens"), jnp.ones(16)
            ),
            SpecError,
            "no gradient",
        ),
    ],
)
def test_wrong_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(sharded(call), jax.ShapeDtypeStruct((1, 16, 2, 4), jnp.float32))


def test_torch_needs_a_process_group():
    with pytest.raises(SpecError, match="init_process_group"):
        cp.ring_attention(Spec(), *[torch.zeros(1, 2, 1, 4)] * 3)
