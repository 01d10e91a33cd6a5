"""Tables as plain text or Markdown."""

from __future__ import annotations

from collections.abc import Sequence


def render(header: Sequence[str], lines: Sequence[Sequence[str]], *, labels: int, markdown: bool = False) -> str:
    """The first `labels` columns align left, and the rest, being numbers, right."""
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]

    def line(cells: Sequence[str]) -> str:
        padded = [(str.ljust if n < labels else str.rjust)(cell, widths[n]) for n, cell in enumerate(cells)]
        return f"| {' | '.join(padded)} |" if markdown else "  ".join(padded).rstrip()

    rule = ["-" * (width - 1) + (":" if markdown and n >= labels else "-") for n, width in enumerate(widths)]
    return "\n".join(map(line, [header, rule, *lines]))
