"""Tiny random transformers models give eager attention's results, or fail with the cause and the remedy."""

import copy
import itertools

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, masking_utils

import attnhub.integrations.transformers
from attnhub import UnsupportedError
from attnhub.integrations.transformers import hooks

attnhub.integrations.transformers.register()

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 32}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
DECODERS = {
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
    "llama": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 4, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 6},
    "gpt_oss": GROUPED | EXPERTS | {"sliding_window": 4},
    "llama4_text": GROUPED
    | EXPERTS
    | {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "intermediate_size_mlp": 32},
}
OTHERS = {
    "bert": {"intermediate_size": 32},
    "modernbert": {"intermediate_size": 32, "local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "vit": {"intermediate_size": 32, "image_size": 12, "patch_size": 4},
    "t5": {"d_ff": 32, "d_kv": 8, "num_decoder_layers": 1},
    "swin": {"image_size": 14, "patch_size": 1, "embed_dim": 8, "depths": [2], "num_attention_heads": [2]},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
}
CONFIGS = DECODERS | OTHERS

IDS = torch.randint(2, 50, (2, 11), generator=torch.Generator().manual_seed(0))
PADDING = {
    "none": None,
    "ones": torch.ones(2, 11, dtype=torch.long),
    "left": (torch.arange(11) >= torch.tensor([[3], [0]])).long(),
    "right": (torch.arange(11) < torch.tensor([[11], [6]])).long(),
}
DOCUMENTS = [0, 5, 6, 11]
POSITIONS = torch.tensor([[0, 1, 2, 3, 4, 0, 0, 1, 2, 3, 4]])


def build(name, implementation="attnhub", **changes):
    """The same weights whatever the implementation, and large enough that attention is far from uniform."""
    settings = copy.deepcopy(SIZES | TOKENS | {"initializer_range": 0.3} | CONFIGS.get(name, {}) | changes)
    torch.manual_seed(0)
    auto = AutoModelForCausalLM if name in DECODERS else AutoModel
    return auto.from_config(AutoConfig.for_model(name, **settings), attn_implementation=implementation).eval()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * max(expected.abs().max().item(), 1))


def assert_like_eager(name, run):
    """Compares `run(model)` and its gradients."""
    found = []
    for implementation in ("attnhub", "eager"):
        model = build(name, implementation)
        result = run(model)
        (result * torch.randn(result.shape, generator=torch.Generator().manual_seed(1))).sum().backward()
        found.append([result, *(weight.grad for weight in model.parameters() if weight.grad is not None)])
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected)


@pytest.fixture
def features(monkeypatch):
    """What each layer's call asks of a backend."""
    seen = []

    def spy(spec, q, k, v):
        seen.append(set(attnhub.explain(spec, q, k, v).problem.features) - {"grouped_heads", "softcap"})
        return attnhub.attention(spec, q, k, v)

    monkeypatch.setattr(hooks, "attention", spy)
    return seen


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("name", [*DECODERS, "bert", "modernbert"])
def test_outputs_and_gradients_match_eager(name, padding):
    keep = PADDING[padding]
    assert_like_eager(name, lambda model: model(IDS, attention_mask=keep)[0][... if keep is None else keep.bool()])


@pytest.mark.parametrize(("name", "side"), [("vit", 12), ("swin", 14)])
def test_vision_models_match_eager(name, side):
    pixels = torch.randn(2, 3, side, side, generator=torch.Generator().manual_seed(0))
    assert_like_eager(name, lambda model: model(pixels)[0])


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("name", ["bart", "t5"])
def test_cross_attention_matches_eager(name, padding):
    assert_like_eager(name, lambda model: model(IDS, PADDING[padding], decoder_input_ids=IDS[:, :4])[0])


def test_gradient_checkpointing_matches_eager():
    def run(model):
        model.gradient_checkpointing_enable()
        return model.train()(IDS, attention_mask=PADDING["right"], use_cache=False).logits[:, :6]

    assert_like_eager("gpt2", run)


OFFSETS = {f"cu_seq_lens_{side}": torch.tensor(DOCUMENTS, dtype=torch.int32) for side in "qk"}
PACKING = {"no cache": {"use_cache": False}, "cache": {}, "ones": {"attention_mask": PADDING["ones"][:1]}}
PACKING |= {"offsets": OFFSETS, "both": OFFSETS | {"use_cache": False}}


@pytest.mark.parametrize(
    ("name", "packing"),
    [("llama", packing) for packing in PACKING]
    + [(name, packing) for name in ("gpt2", "gemma2", "gpt_oss") for packing in ("no cache", "cache", "offsets")]
    + [("bert", "offsets"), ("modernbert", "offsets")],
)
def test_packed_documents_match_separate_runs(name, packing):
    def run(model):
        if model.config._attn_implementation == "eager":
            return torch.cat([model(IDS[:1, a:b])[0] for a, b in itertools.pairwise(DOCUMENTS)], dim=1)
        return model(IDS[:1], position_ids=POSITIONS, **PACKING[packing])[0]

    assert_like_eager(name, run)


def test_offsets_of_one_row_become_a_layout_and_those_of_several_a_mask(features):
    model = build("llama", num_hidden_layers=1)
    one = model(IDS[:1], position_ids=POSITIONS, **PACKING["both"]).logits
    two = model(IDS, position_ids=POSITIONS, cu_seq_lens_q=torch.tensor([*DOCUMENTS, 22])).logits
    assert_close(two[:1], one)
    assert features == [{"packed", "causal"}, {"any_mask"}]


def test_encoders_offsets_become_a_layout_unless_its_keys_have_their_own(features):
    model, offsets = build("bert", num_hidden_layers=1), OFFSETS["cu_seq_lens_q"]
    shared = model(IDS[:1], cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)[0]
    assert_close(shared, model(IDS[:1], **OFFSETS)[0])
    assert features == [{"packed"}, {"any_mask"}]


def test_offsets_do_not_replace_a_models_own_groups():
    q, v, groups = torch.zeros(1, 1, 11, 11), torch.eye(11)[None, None], IDS[:1] % 2
    given = {"and_mask_function": masking_utils.packed_sequence_mask_function(groups)}
    mask = masking_utils.create_causal_mask(build("llama").config, q[0], None, None, **given)
    weights, _ = hooks.attend(torch.nn.Module(), q, q, v, mask, **OFFSETS)
    ids = groups[0] + 2 * (POSITIONS[0] == 0).cumsum(0)
    assert torch.equal(weights[0, :, 0] > 0, (ids[:, None] == ids).tril())


@pytest.mark.parametrize("filler", [0, 1])
def test_positions_that_skip_or_that_fill_padding_start_no_document(filler):
    keep = PADDING["left"] * (torch.arange(11) != 7)
    positions = torch.where(keep.bool(), 2 * (keep.cumsum(-1) - 1), filler)
    assert_like_eager("llama", lambda model: model(IDS, keep, positions).logits[keep.bool()])


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS)
@torch.no_grad()
def test_cached_steps_match_one_eager_pass(name, cache, padding):
    model, keep = build(name), PADDING[padding]
    past = (
        transformers.StaticCache(model.config, 16)
        if cache == "static"
        else transformers.DynamicCache(config=model.config)
    )
    steps = [
        model(IDS[:, a:b], attention_mask=None if keep is None else keep[:, :b], past_key_values=past).logits
        for a, b in itertools.pairwise([0, 2, 3, 6, 7, 10, 11])
    ]
    valid = ... if keep is None else keep.bool()
    assert_close(torch.cat(steps, dim=1)[valid], build(name, "eager")(IDS, attention_mask=keep).logits[valid])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "gpt_oss"])
def test_generate_gives_eagers_logits(name, cache):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (
        build(name, one).generate(IDS, attention_mask=PADDING["left"], cache_implementation=cache, **options).logits
        for one in ("attnhub", "eager")
    )
    assert_close(torch.stack(actual), torch.stack(expected))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_t5_generates_eagers_logits(cache):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "decoder_start_token_id": 1}
    actual, expected = (
        transformers.T5ForConditionalGeneration(build("t5", one).config)
        .eval()
        .generate(IDS, attention_mask=PADDING["right"], cache_implementation=cache, **options)
        for one in ("attnhub", "eager")
    )
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.parametrize(
    ("name", "inputs"),
    [("llama", {"attention_mask": PADDING["right"]}), ("gemma2", {"position_ids": POSITIONS, "use_cache": False})],
)
@torch.no_grad()
def test_model_compiles_to_one_graph(name, inputs):
    actual = torch.compile(build(name, num_hidden_layers=1), backend="eager", fullgraph=True)(IDS, **inputs).logits
    assert_close(actual, build(name, "eager", num_hidden_layers=1)(IDS, **inputs).logits)


@pytest.mark.parametrize("padding", ["none", "ones"])
@pytest.mark.parametrize(("name", "prefill"), [("llama", [{"causal"}] * 2), ("gemma2", [{"window"}, {"causal"}])])
def test_plain_prompt_is_a_plain_window_and_a_decoding_step_has_no_mask(name, prefill, padding, features):
    build(name).generate(IDS, attention_mask=PADDING[padding], max_new_tokens=2)
    assert features == [*prefill, set(), set()]


def test_unpadded_encoder_has_no_mask(features):
    build("bert")(IDS, attention_mask=PADDING["ones"])
    assert features == [set(), set()]


def test_mask_contents_are_not_read_off_the_cpu():
    keep, counter = torch.ones(2, 5, dtype=torch.bool, device="meta"), torch.zeros((), dtype=torch.long, device="meta")
    told = hooks.describe_mask(2, 1, 8, counter, 0, masking_utils.causal_mask_function, keep).description
    assert repr(told.mask) == "(causal() & key_padding(array[2, 8]))"
    assert told.placement["q_offset"] is not counter


@pytest.mark.parametrize(
    "function",
    [
        masking_utils.sliding_window_overlay(3),
        masking_utils.sliding_window_overlay(0),
        masking_utils.sliding_window_bidirectional_mask_function(2),
        masking_utils.chunked_causal_mask_function(3, torch.tensor([2, 0])),
        masking_utils.or_masks(masking_utils.causal_mask_function, lambda b, h, q, kv: abs(q - kv) < 3),
        masking_utils.or_masks(
            masking_utils.causal_mask_function, masking_utils.packed_sequence_mask_function(IDS % 3)
        ),
    ],
)
@pytest.mark.parametrize(
    ("sq", "sk", "q_offset", "kv_offset"), [(7, 7, 0, 0), (1, 4, 8, 5), (3, 8, 4, 1), (2, 3, 0, 0)]
)
def test_mask_function_keeps_the_keys_that_transformers_keeps(function, sq, sk, q_offset, kv_offset):
    assert_keeps_the_same_keys(function, sq, sk, q_offset, kv_offset)


@pytest.mark.parametrize(
    "function",
    [
        masking_utils.sliding_window_causal_mask_function(3),
        masking_utils.sliding_window_bidirectional_mask_function(2),
        masking_utils.chunked_causal_mask_function(3, torch.tensor([2, 0])),
    ],
)
def test_mask_function_of_a_packed_rows_positions_does_too(function):
    positions = POSITIONS.expand(2, -1)
    documents = masking_utils.packed_sequence_mask_function((positions == 0).cumsum(-1))
    moved = masking_utils.and_masks(lambda b, h, q, kv: function(b, h, positions[b, q], positions[b, kv]), documents)
    assert_keeps_the_same_keys(moved, 11, 11, 0, 0)


def assert_keeps_the_same_keys(function, sq, sk, q_offset, kv_offset):
    given = (2, sq, sk, q_offset, kv_offset, function, PADDING["left"].bool())
    q, k, v = torch.zeros(2, 1, sq, sk), torch.zeros(2, 1, sk, sk), torch.eye(sk).expand(2, 1, sk, sk)
    weights, _ = hooks.attend(torch.nn.Module(), q, k, v, hooks.describe_mask(*given))
    assert torch.equal(weights.transpose(1, 2) > 0, masking_utils.sdpa_mask(*given, allow_is_causal_skip=False))


@pytest.mark.parametrize(
    "function",
    [
        lambda b, h, q, kv: (q - kv) % 2 == 0,
        lambda b, h, q, kv: kv <= q - h,
        lambda b, h, q, kv: kv != q,
        lambda b, h, q, kv: kv <= q or kv < 2,
        lambda b, h, q, kv: torch.logical_not(kv > q),
        lambda b, h, q, kv: torch.tensor(True),
        masking_utils.blockwise_overlay(IDS),
        lambda b, h, q, kv: (kv <= q) & (IDS[b, kv] <= IDS[b, q]) & (IDS[b, q] == IDS[b, kv]),
    ],
)
def test_other_mask_functions_are_refused(function):
    with pytest.raises(UnsupportedError, match=r"mask function.*'eager'"):
        hooks.describe_mask(2, 11, 11, mask_function=function)


def test_attention_dropout_follows_torchs_generator_and_acts_only_while_training():
    model, logits = build("gpt2", attn_pdrop=0.5), []
    assert_close(model(IDS).logits, build("gpt2")(IDS).logits)
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        logits.append(model.train()(IDS).logits)
    assert torch.equal(logits[0], logits[1]) and not torch.allclose(logits[0], logits[2], atol=0.01)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_output_attentions_is_refused(name):
    with pytest.raises(UnsupportedError, match=r"output_attentions.*'eager'"):
        build(name)(IDS, output_attentions=True)


@pytest.mark.parametrize("boolean", [False, True])
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_dense_mask_matches_eager(name, boolean):
    keep = IDS[:, None, :, None] % 3 == IDS[:, None, None, :] % 3

    def run(model):
        as_booleans = boolean and model.config._attn_implementation == "attnhub"  # Eager attention would add them.
        mask = keep if as_booleans else torch.where(keep, 0, torch.finfo().min)
        return (model.encoder if name == "t5" else model)(IDS, attention_mask=mask)[0]

    assert_like_eager(name, run)


@pytest.mark.parametrize("mask", [torch.zeros(2, 11, 11), torch.ones(2, 1, 11, 11, dtype=torch.long)])
def test_other_dense_masks_are_refused(mask):
    with pytest.raises(UnsupportedError, match=r"11, 11\].*2-d padding mask"):
        build("llama")(IDS, attention_mask=mask)


@pytest.mark.parametrize("keyword", ["indices", "block_indices"])
def test_sparse_indices_are_refused(keyword):
    with pytest.raises(UnsupportedError, match=rf"\({keyword}\).*'eager'"):
        build("llama")(IDS, **{keyword: IDS})


@pytest.mark.parametrize("name", ["bloom", "deberta-v2"])
def test_model_with_attention_of_its_own_is_refused_and_still_loads_without_attnhub(name):
    with pytest.raises(UnsupportedError, match=r"by itself.*'eager'"):
        build(name)
    assert build(name, "eager").config._attn_implementation == "eager"


def test_users_subclass_is_judged_by_the_model_that_it_extends():
    defined_in_a_notebook = type("Mine", (transformers.LlamaForCausalLM,), {"__module__": "no_such_file"})
    assert defined_in_a_notebook(build("llama").config).config._attn_implementation == "attnhub"


@pytest.mark.parametrize("use", [lambda x: IDS + x, lambda x: x[:, :, :2], lambda x: x.to(bool), lambda x: 1 - x])
def test_model_that_applies_the_mask_itself_is_refused(use):
    with pytest.raises(UnsupportedError, match=r"mask as a tensor.*'eager'"):
        use(hooks.describe_mask(2, 11, 11))


def test_mask_of_another_size_is_refused():
    x = torch.zeros(1, 1, 5, 8)
    with pytest.raises(UnsupportedError, match=r"\(4, 4\).*\(5, 5\)"):
        hooks.attend(torch.nn.Module(), x, x, x, hooks.describe_mask(1, 4, 4))


def test_packed_documents_with_cached_keys_are_refused():
    model = build("llama")
    past = model(IDS[:1]).past_key_values
    with pytest.raises(UnsupportedError, match="use_cache=False"):
        model(IDS[:1], past_key_values=past, cu_seq_lens_q=torch.tensor(DOCUMENTS))
