"""Device code only: plain Python, which CuTe DSL traces. `flow.py` has its loops, branches and variables.

A block is persistent. For each item of work it owns a tile of rows, queries or keys, and walks over the other side's in
steps. Query heads that share a key head are folded into the rows, head fastest. A slot is a batch entry under Dense;
Packed has one slot, whose tiles span sequences. `roles.py` says what each warp does.
"""

from typing import Any, TypeAlias

Value: TypeAlias = Any  # one of the DSL's scalars, or a number
# A numpy array of values, which broadcasts as any other. A thread's share of a matmul's result is `[2, columns / 4]`.
Values: TypeAlias = Any
