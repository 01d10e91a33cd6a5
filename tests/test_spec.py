"""A Spec as a value, how a call reads it, and the manual's examples."""

import copy
import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils import _pytree as torch_pytree

import attnhub
from attnhub import Dense, Packed, Spec, masks


def full_spec(array):
    return Spec(
        layout=Dense("bhsd", kv_lengths=array([3, 4])),
        mask=~masks.segments(array([0, 0, 1, 1])) | masks.window(2, array([1, 2])),
        q_offset=array(1),
        scale=0.5,
        softcap=30,
        sinks=array([0.5]),
        out_dtype="float16",
        deterministic=True,
    )


def test_defaults():
    unset = dict.fromkeys(["mask", "align", "q_offset", "kv_offset", "scale", "softcap", "sinks", "out_dtype"])
    unset |= dict.fromkeys(["score", "scales", "bias", "dropout"])
    assert Spec().fields() == unset | {"layout": "bshd", "deterministic": False}


def test_fields_come_back_as_given():
    offsets, lengths, sinks = torch.tensor([0, 2]), torch.tensor([1]), torch.zeros(1)
    spec = Spec(layout=Packed(offsets, kv_lengths=lengths), mask=masks.causal(), kv_offset=-2, sinks=sinks)
    assert spec.layout.cu_seqlens is offsets and spec.layout.kv_lengths is lengths and spec.sinks is sinks
    assert (spec.layout.lengths, spec.mask, spec.q_offset, spec.kv_offset) == (None, masks.causal(), None, -2)


def test_fields_are_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        Spec("bhsd")


@pytest.mark.parametrize("value", [Spec(), Dense(), Packed(torch.tensor([0])), masks.causal()], ids=repr)
@pytest.mark.parametrize("name", ["mask", "lengths", "key", "arrays"])
def test_values_are_immutable(value, name):
    with pytest.raises(AttributeError, match="immutable"):
        setattr(value, name, None)
    with pytest.raises(AttributeError, match="immutable"):
        delattr(value, name)


def test_replace_changes_a_copy_and_checks_it():
    spec = full_spec(torch.tensor)
    assert spec.replace() == spec
    assert (spec.replace(scale=None).scale, spec.scale) == (None, 0.5)
    with pytest.raises(attnhub.SpecError, match="not both"):
        spec.replace(align="end")
    with pytest.raises(TypeError, match="causal"):
        spec.replace(causal=True)


def test_equal_specs_hold_the_same_arrays():
    sinks = torch.zeros(2)
    assert len({Spec(sinks=sinks), Spec(sinks=sinks), Spec(sinks=sinks.clone()), Spec()}) == 3
    assert Spec(mask=masks.window(1, 2)) != Spec(mask=masks.window(2, 1))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"softcap": 0}, {}),
        ({"scale": np.float32(0.5), "softcap": np.int64(3)}, {"scale": 0.5, "softcap": 3.0}),
        ({"q_offset": np.int64(2**30), "kv_offset": np.int8(-3)}, {"q_offset": 2**30, "kv_offset": -3}),
        ({"mask": masks.window(np.uint8(255), np.int32(0))}, {"mask": masks.window(255, 0)}),
        *(({"out_dtype": x}, {"out_dtype": "float16"}) for x in (torch.half, jnp.float16, np.half, np.dtype("half"))),
    ],
)
def test_other_spellings_give_the_same_spec(given, meant):
    assert Spec(**given) == Spec(**meant)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda spec: pickle.loads(pickle.dumps(spec))])
@pytest.mark.parametrize("array", [torch.tensor, jnp.array])
def test_copies_keep_structure_and_contents(duplicate, array):
    spec = full_spec(array)
    other = duplicate(spec)
    assert type(other) is Spec and other.key == spec.key
    assert [x.tolist() for x in other.arrays] == [x.tolist() for x in spec.arrays]


@pytest.mark.parametrize(("array", "tree"), [(torch.tensor, torch_pytree), (jnp.array, jax.tree_util)])
def test_pytree_leaves_are_the_arrays(array, tree):
    spec = full_spec(array)
    assert [x.tolist() for x in tree.tree_leaves(spec)] == [[3, 4], [0, 0, 1, 1], [1, 2], 1, [0.5]]
    assert [len(tree.tree_leaves(part)) for part in (spec.layout, spec.mask, Packed(array([0])))] == [1, 2, 1]
    doubled = tree.tree_map(lambda x: 2 * x, spec)
    assert (doubled.sinks.tolist(), doubled.layout.kv_lengths.tolist(), doubled.scale) == ([1.0], [6, 8], 0.5)
    assert tree.tree_map(lambda _: "any leaf", spec).sinks == "any leaf"


def test_repr_shows_shapes_and_no_contents():
    assert repr(full_spec(torch.tensor)) == (
        "Spec(layout=Dense(order='bhsd', kv_lengths=array[2]), mask=(~segments(array[4], None) | window(2, array[2])), "
        "q_offset=array[], scale=0.5, softcap=30.0, sinks=array[1], out_dtype='float16', deterministic=True)"
    )


@pytest.mark.parametrize(
    ("spec", "sk", "features"),
    [
        (Spec(), 6, set()),
        (Spec(mask=masks.window(), q_offset=3), 6, set()),
        (Spec(mask=masks.causal(), align="end"), 4, {"causal"}),
        (Spec(mask=masks.window(None, 0), align="end"), 6, {"causal", "align_end"}),
        (Spec(mask=masks.sliding_window(2), align="start"), 6, {"window", "align_start"}),
        (Spec(mask=masks.causal(), q_offset=0), 4, {"causal", "offsets"}),
        (Spec(mask=masks.prefix(2)), 6, {"any_mask"}),
        (Spec(mask=masks.causal(), layout=Dense(lengths=torch.tensor([2]))), 4, {"causal", "lengths"}),
        (Spec(scale=0, out_dtype=torch.float32), 4, {"nonpositive_scale"}),
    ],
    ids=lambda x: "+".join(sorted(x)) if isinstance(x, set) else repr(x),
)
def test_call_asks_a_backend_for_no_more_than_it_uses(spec, sk, features):
    q, k = torch.zeros(1, 4, 1, 8), torch.zeros(1, sk, 1, 8)
    assert attnhub.explain(spec, q, k, k).problem.features == features


@pytest.mark.parametrize(("b", "sq", "sk"), [(0, 3, 3), (2, 0, 3), (2, 3, 0), (2, 0, 0)])
def test_empty_arrays_are_valid_with_every_mask(b, sq, sk):
    ones = torch.ones(b, dtype=torch.int32)
    mask = masks.segments(torch.zeros(b, sq, dtype=torch.int32), torch.zeros(sk, dtype=torch.int32))
    mask &= masks.key_padding(torch.ones(b, sk)) & masks.chunks(ones) & masks.compressed(2)
    q, k = torch.ones(b, sq, 1, 8), torch.ones(b, sk, 1, 8)
    out, lse = attnhub.attention(Spec(mask=mask, q_offset=ones), q, k, k, return_lse=True)
    assert torch.equal(out, torch.zeros_like(q)) and torch.equal(lse, torch.full((b, 1, sq), -torch.inf))


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/spec.md",
        "docs/masks.md",
        "docs/inference.md",
        "docs/transformers.md",
        "docs/jax.md",
        "docs/context-parallel.md",
        "docs/torch.md",
        "docs/porting.md",
        "docs/flax.md",
        "docs/diffusers.md",
    ],
)
def test_manual_examples_run(page):
    text = (Path(__file__).parents[1] / page).read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert any("assert" in example for example in examples)
    names = {}
    for example in examples:
        exec(example, names)
