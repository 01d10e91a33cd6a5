"""attnhub as the attention of Hugging Face transformers' models."""

from attnhub.integrations.extras import extra


def register() -> None:
    """Makes `attn_implementation="attnhub"` available. Calling it again changes nothing."""
    with extra("transformers"):
        from attnhub.integrations.transformers import hooks
    hooks.register()
