"""The compiled host code that encodes a program's TMA descriptors and launches its kernels, from any framework."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import cute
from cutlass.experimental import cuda

from attnhub.frameworks.cute.outline import Outline, fill, rebuild
from attnhub.frameworks.cute.program import Launch, TensorMap

_DTYPES = {"float16": cutlass.Float16, "bfloat16": cutlass.BFloat16, "float32": cutlass.Float32}


def launch_all(stream: Any, outline: Outline, arguments: Sequence[Any]) -> None:
    """Call it while the DSL traces host code."""
    typed = [getattr(cutlass, name)(value) for name, value in zip(outline.types, arguments, strict=True)]
    for launch in fill(outline.tree, typed.__getitem__):
        cutlass.if_generate(launch.blocks > 0, functools.partial(_launch, stream, launch))


def with_parameters(function: Callable[..., None], name: str, annotations: Sequence[Any]) -> Callable[..., None]:
    """The DSL reads a function's signature, and takes annotations from named parameters only."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(f"a{n}", kind, annotation=each) for n, each in enumerate(annotations)]
    function.__name__ = function.__qualname__ = name
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


def _launch(stream: Any, launch: Launch) -> None:
    kernel, leaves = launch.kernel, list[Any]()
    body = pkgutil.resolve_name(kernel.function)

    def encoded(x: Any) -> Any:
        leaves.append(_descriptor(x) if isinstance(x, TensorMap) else x)

    def entry(*values: Any) -> None:
        given = (x.get_ptr().toint() if isinstance(x, cuda.TensorMap) else x for x in values)
        body(*_map(lambda _: next(given), launch.args), kernel.static)

    _map(encoded, launch.args)
    kinds = [cutlass.GridConstant[cuda.TensorMap] if isinstance(x, cuda.TensorMap) else type(x) for x in leaves]
    compiled = cute.kernel(preprocess=False)(with_parameters(entry, body.__name__, kinds))
    compiled.set_name_prefix(f"attnhub_{body.__name__}", remove_cutlass_symbol=True, keep_mangled_name=False)
    compiled(*leaves).launch(
        grid=[launch.blocks],
        block=[kernel.threads],
        smem=kernel.shared,
        min_blocks_per_mp=kernel.resident,
        # In percent of the 228 KB. Left out, the DSL would ask the driver, which CI has not.
        preferred_smem_carveout=min(-(-100 * kernel.resident * (kernel.shared + 1024) // (228 * 1024)), 100),
        use_pdl=True,
        stream=stream,
    )


def _map(function: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, tuple) and not isinstance(x, TensorMap):
        return rebuild(type(x), [_map(function, item) for item in x])
    return None if x is None else function(x)


def _descriptor(x: Any) -> Any:
    return cuda.create_tensor_map_tiled(
        x.base,
        _DTYPES[x.box.dtype],
        x.shape,
        [stride >> 4 for stride in x.strides],
        x.box.shape,
        swizzle=cuda.TensorMapSwizzle[f"s{x.box.swizzle}b" if x.box.swizzle else "none"],
        l2_promotion=cuda.TensorMapL2Promotion.l2_128b,
    )
