"""Every use of transformers' private API."""

from transformers.utils.output_capturing import _active_collector


def collecting_attentions() -> bool:
    """Whether the running model was asked for its attention weights. GPT-2 and others do not tell the hook."""
    return "attentions" in (_active_collector.get() or ())  # type: ignore[no-untyped-call]
