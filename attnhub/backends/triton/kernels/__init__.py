"""Device code only.

A block owns one tile of rows, queries or keys, and walks over tiles of the other side. A key head's query heads are
folded into the rows, head fastest: query row r is token r // group. A slot is a batch entry under Dense; Packed has
one slot, whose tiles span sequences.
"""

from typing import TypeAlias

import triton.language as tl

# Triton evaluates annotations, and allows only its own types there.
Block: TypeAlias = tl.tensor  # a scalar or a block, of values or pointers
Tile: TypeAlias = tl.tuple  # of blocks
