"""Masks as literal pictures: a line for each query, `#` for a key that it sees.

With one-hot values, out is 0 exactly where a key is hidden, so a backend draws the picture too.
"""

from typing import Any, NamedTuple

from attnhub_conformance.call import Array, Call, Mask, OneHot, mask
from attnhub_conformance.case import Case
from attnhub_conformance.cases.parts import CAUSAL


class Picture(NamedTuple):
    call: Call
    lines: list[str]


def picture(keep: Mask, drawing: str, **fields: Any) -> Picture:
    lines = drawing.split()
    return Picture(Call(len(lines), len(lines[0]), mask=keep, values=OneHot(), **fields), lines)


PICTURES = {
    "causal.picture": (
        picture(CAUSAL, "###.. ####. #####", align="end"),
        picture(CAUSAL, "#.... ##... ###..", align="start"),
        picture(CAUSAL, ".. .. #. ##", align="end"),
        picture(CAUSAL, "#... ##.. ###. ####"),
    ),
    "window.picture": (
        picture(mask("window", 1, 2), "###... ####.. .####. ..#### ...### ....##"),
        picture(mask("window", 1, None), "#### #### .### ..##"),
        picture(mask("sliding_window", 2), "..##.. ...##. ....##", align="end"),
    ),
    "offsets.picture": (
        picture(CAUSAL, "..... #.... ##... ###..", q_offset=4, kv_offset=5),
        picture(CAUSAL, "###.. ####. ##### #####", q_offset=-1, kv_offset=-3),
    ),
    "prefix.picture": (picture(CAUSAL | mask("prefix", 3), "###.. ###.. ###.. ####. #####"),),
    "chunks.picture": (
        # Positions -2 and -1 share a chunk that no key is in: division rounds down, not towards zero.
        picture(mask("chunks", 3), ".... .... ###. ###. ###. ...#", align="end"),
        picture(mask("chunks", 2), "..##.. ....## ....##", align="end"),
    ),
    "segments.picture": (
        picture(
            mask("segments", Array((7, -1, 7, 3), rows=1), Array((3, 7, 7, 0, -1), rows=1)), ".##.. ....# .##.. #...."
        ),
    ),
    "key_padding.picture": (picture(mask("key_padding", Array((0, 1, 1, 0, 1), "bool", rows=1)), ".##.# .##.#"),),
    "compressed.picture": (
        picture(mask("compressed"), "... #.. #.. ##. ##. ### ###"),
        picture(mask("compressed", 4, 2), "##... ###.. ###.. ####.", q_offset=6),
    ),
    "neighborhood.picture": (
        picture(mask("neighborhood", (2, 3), (0, 1)), "##.... ###... .##... ...##. ...### ....##"),
        picture(
            mask("neighborhood", (3, 3), (1, 1)),
            "##.##.... ######... .##.##... ##.##.##. ######### .##.##.## ...##.##. ...###### ....##.##",
        ),
    ),
    "blocks.picture": (
        picture(
            mask("blocks", Array((1, 0, 1, 0, 1, 0), "bool", shape=(1, 1, 2, 3)), (2, 3)), "###...# ###...# ...###."
        ),
    ),
    "selected.picture": (
        picture(
            mask("selected", Array((2, 0, -1, 1, -1, -1, 1, 1), "int64", shape=(1, 1, 4, 2)), 2),
            "##..# ..##. ..... ..##.",
            group=3,
        ),
    ),
    "array.picture": (picture(mask("array", Array((0, 1, 1, 1, 0, 0), "bool", rows=2)), ".## #.."),),
    "dilated.picture": (picture(mask("custom", "dilated", 4, 2), "#.#.#... .#.#.#.. ..#.#.#. ...#.#.#", align="end"),),
    "custom_mask.picture": (picture(mask("custom", "rounds_down"), ".###... #.###.. .#.###. ..#.###"),),
    "combined.picture": (
        picture(~mask("window", 1, 0) & (CAUSAL | mask("chunks", 3)), ".##... ..#... #..... ##..## ###..# ####.."),
    ),
}

CASES = tuple(Case(name, tuple(each.call for each in group), core=len(group)) for name, group in PICTURES.items())
