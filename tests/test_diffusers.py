"""Tiny random diffusers models give the same results with attnhub's processors as with their own."""

import copy
import pickle

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import Attention, AttnProcessor, IPAdapterAttnProcessor2_0

import attnhub
from attnhub import SpecError, UnsupportedError
from attnhub.integrations import sdpa
from attnhub.integrations.diffusers import enable, processor


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=[16],
        down_block_types=["CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D"],
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    keep = torch.arange(5) < torch.tensor([[3], [5]])
    return model, lambda model: model(randn(2, 4, 4, 4), 3, randn(2, 5, 8), encoder_attention_mask=keep).sample


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )
    inputs = (randn(2, 9, 4), randn(2, 5, 8), randn(2, 8), torch.tensor([0.2, 0.7]), 9 * randn(9, 3), randn(5, 3))
    return model, lambda model: model(*inputs).sample


def autoencoder():
    model = diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4)
    return model, lambda model: model(randn(1, 3, 4, 4)).sample


@pytest.fixture
def calls(monkeypatch):
    seen = []
    monkeypatch.setattr(sdpa, "attention", lambda *args: seen.append(None) or attnhub.attention(*args))
    return seen


@pytest.mark.parametrize("build", [unet, flux, autoencoder])
def test_outputs_and_gradients_match_and_every_layer_is_served(build, calls):
    torch.manual_seed(0)
    stock, run = build()
    ours, found = copy.deepcopy(stock), []
    enable(ours)
    enable(ours)
    for model in (ours, stock):
        out = run(model)
        out.square().mean().backward()
        found.append([out, *(weight.grad for weight in model.parameters())])
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)
    assert len(calls) == len(stock.attn_processors) > 0


def test_processor_with_weights_keeps_its_class_weights_and_keywords(calls):
    original = IPAdapterAttnProcessor2_0(8, 8, num_tokens=(2,))
    layer = Attention(8, 8, heads=2, dim_head=4, processor=original)
    inputs, masked = (randn(1, 4, 8), (randn(1, 3, 8), [randn(1, 1, 2, 8)])), [torch.eye(2)[None, None]]
    expected, names = layer(*inputs, ip_adapter_masks=masked), list(layer.state_dict())
    enable(layer)
    assert isinstance(layer.processor, IPAdapterAttnProcessor2_0) and list(layer.state_dict()) == names
    assert layer.processor.to_k_ip is original.to_k_ip
    for one in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(one(*inputs, ip_adapter_masks=masked), expected)
    assert len(calls) == 6


def test_default_processor_compiles():
    layer, x = Attention(8, heads=2, dim_head=4), randn(1, 4, 8)
    expected = layer(x)
    layer.set_processor(processor())
    torch.testing.assert_close(torch.compile(layer, backend="eager", fullgraph=True)(x), expected)


def test_processor_or_model_that_would_not_reach_attnhub_is_refused():
    with pytest.raises(UnsupportedError, match="AttnProcessor did not call"):
        Attention(8, processor=processor(AttnProcessor()))(randn(1, 4, 8))
    with pytest.raises(SpecError, match="Linear has no attention layer"):
        enable(torch.nn.Linear(1, 1))
