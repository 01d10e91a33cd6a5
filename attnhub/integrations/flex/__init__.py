"""A drop-in for `torch.nn.attention.flex_attention`, which takes its users' mask and score functions unchanged."""

from attnhub.integrations.extras import extra

with extra("torch"):
    from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, and_masks, noop_mask, or_masks

    from attnhub.integrations.flex.call import create_block_mask, flex_attention
    from attnhub.integrations.flex.mods import as_mask, as_score

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "and_masks",
    "as_mask",
    "as_score",
    "create_block_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]
