"""Compares attnhub with eager attention on pretrained models: logits, gradients, packing and generation.

    scripts/in-env demo python scripts/pretrained.py [NAME...]

It downloads about 2 GB of weights.
"""

import sys

import torch
import transformers
from transformers import AutoTokenizer

from attnhub.integrations.transformers import register

MODELS = {
    "openai-community/gpt2": transformers.AutoModelForCausalLM,
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,  # a Llama
    "google-bert/bert-base-uncased": transformers.AutoModelForMaskedLM,
    "google/vit-base-patch16-224": transformers.AutoModelForImageClassification,
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
}
TEXTS = ["Translate English to German: the river was cold, and the boat was far too small.", "A short one."]
TOLERANCE = 1e-3  # of the largest value


def with_gradients(model, logits):
    loss = logits.log_softmax(-1)[..., 7].mean()
    gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    return logits.detach(), torch.cat([x.flatten() for x in gradients if x is not None])


def results(name, implementation):
    """Yields (what, tensor)."""
    model = MODELS[name].from_pretrained(name, dtype=torch.float32, attn_implementation=implementation)
    if model.main_input_name == "pixel_values":
        pixels = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
        yield from zip(("logits", "gradients"), with_gradients(model, model(pixels).logits), strict=True)
        return
    decoder = MODELS[name] is transformers.AutoModelForCausalLM
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left" if decoder else "right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    more = {"decoder_input_ids": batch.input_ids} if model.config.is_encoder_decoder else {}
    logits = model(**batch, **more).logits[batch.attention_mask.bool()]
    yield from zip(("padded logits", "padded gradients"), with_gradients(model, logits), strict=True)
    if decoder:
        documents = [torch.tensor([ids]) for ids in tokenizer(TEXTS).input_ids]
        if implementation == "eager":
            logits = torch.cat([model(ids).logits for ids in documents], dim=1)
        else:
            positions = torch.cat([torch.arange(ids.shape[1]) for ids in documents])[None]
            logits = model(torch.cat(documents, dim=1), position_ids=positions).logits
        yield from zip(("packed logits", "packed gradients"), with_gradients(model, logits), strict=True)
    for cache in ("dynamic", "static") if model.can_generate() else ():
        options = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        yield (
            f"generate, {cache} cache",
            torch.stack(model.generate(**batch, cache_implementation=cache, **options).logits),
        )


def main(names):
    register()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    gaps = []
    for name in names:
        for (what, ours), (_, eager) in zip(results(name, "attnhub"), results(name, "eager"), strict=True):
            gaps.append(((ours - eager).abs().max() / eager.abs().max()).item())
            print(f"{name:38}{what:26}{gaps[-1]:.1e}", flush=True)
    if not all(gap <= TOLERANCE for gap in gaps):
        sys.exit(f"attnhub and eager attention disagree by more than {TOLERANCE:.0e} of the largest value.")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]).difference(MODELS):
        sys.exit(f"{min(unknown)} is not one of {', '.join(MODELS)}.")
    main(sys.argv[1:] or MODELS)
