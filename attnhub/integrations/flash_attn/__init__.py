"""Drop-ins for the functions of the `flash_attn` package.

Positional arguments are in FlashAttention-2's order. Those of FlashAttention-3 and -4 are taken by keyword.
"""

from attnhub.integrations.extras import extra

with extra("torch"):
    from attnhub.integrations.flash_attn.functions import flash_attn_func, flash_attn_varlen_func
    from attnhub.integrations.flash_attn.kvcache import flash_attn_with_kvcache

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]
