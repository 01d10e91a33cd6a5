"""Each drop-in begins with its original's parameters, in their order and with their defaults."""

import inspect

import pytest
import torch

from attnhub.integrations import flex, jax, sdpa

KERNEL_SETTINGS = {"block_sizes", "BLOCK_SIZE"}  # They change nothing, so their defaults need not agree.


def parameters(function):
    found = inspect.signature(function).parameters
    return [(name, None if name in KERNEL_SETTINGS else one.default) for name, one in found.items()]


@pytest.mark.filterwarnings("ignore:.*pallas.*deprecated")
@pytest.mark.parametrize(
    ("module", "ours"),
    [
        ("torch.nn.attention.flex_attention", flex.flex_attention),
        ("torch.nn.attention.flex_attention", flex.create_block_mask),
        ("jax.nn", jax.dot_product_attention),
        ("jax.experimental.pallas.ops.gpu.attention", jax.mha),
    ],
)
def test_python_function(module, ours):
    wanted = parameters(getattr(pytest.importorskip(module), ours.__name__))
    assert parameters(ours)[: len(wanted)] == wanted


def test_sdpa():
    arguments = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    wanted = [(x.name, x.default_value if x.has_default_value() else inspect.Parameter.empty) for x in arguments]
    assert parameters(sdpa.scaled_dot_product_attention) == wanted
