"""attnhub as the attention of Hugging Face transformers' models."""

import importlib.util


def register() -> None:
    """Makes `attn_implementation="attnhub"` available. Calling it again changes nothing."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise ImportError("This needs torch and transformers: pip install 'attnhub[transformers]'")
    from transformers import AttentionInterface, AttentionMaskInterface

    from attnhub.integrations.transformers import hooks

    AttentionInterface.register("attnhub", hooks.attend)
    AttentionMaskInterface.register("attnhub", hooks.describe_mask)
