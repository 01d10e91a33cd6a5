"""What importing attnhub loads, seen from fresh interpreters."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import attnhub

HEAVY = {"torch", "jax", "jaxlib", "triton", "jax_triton", "cutlass", "transformers"}
PUBLIC = ("masks", "scores", "ops", "errors")


def output_of(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_import_loads_no_framework_or_kernel_language():
    loaded = output_of(
        "import sys, attnhub, attnhub.plugin, attnhub.integrations.transformers\n"
        "attnhub.Spec(mask=attnhub.masks.causal()), attnhub.backends()\n"
        "shown = attnhub.masks.custom(lambda b, h, i, j: i % 2 == j).show(2, 2)\n"
        "repr(shown), shown._repr_png_()\n"
        "print(*sys.modules)"
    )
    assert "attnhub.backends.triton" in loaded
    assert HEAVY.isdisjoint(loaded)


def test_missing_library_names_the_install_command():
    extras = {"sdpa": "torch", "flex": "torch", "flash_attn": "torch", "jax": "jax", "flax": "jax"}
    extras |= {"diffusers": "diffusers", "transformers": "transformers"}
    printed = output_of(
        "import importlib, sys, attnhub\n"
        "sys.modules.update(dict.fromkeys(['torch', 'jax', 'diffusers', 'transformers']))\n"
        f"for name in {list(extras)}:\n"
        "    try: importlib.import_module(f'attnhub.integrations.{name}').register()\n"
        "    except ImportError as error: print(str(error).partition('pip install ')[2])"
    )
    assert printed == [f"'attnhub[{extra}]'" for extra in extras.values()]


def test_spec_imports_nothing_that_comes_after_it():
    package = Path(attnhub.__file__).parent
    imported = set()
    for path in [*package.glob("spec/**/*.py"), *(package / f"{name}.py" for name in PUBLIC)]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add("." * node.level + (node.module or ""))
    outside = {name for name in imported if name.split(".")[0] not in sys.stdlib_module_names}
    assert {".".join(name.split(".")[:2]) for name in outside} == {"attnhub.errors", "attnhub.spec", "numpy"}


@pytest.mark.parametrize("order", ["attnhub, {}", "{}, attnhub"])
@pytest.mark.parametrize(("tree", "other"), [("torch.utils._pytree", "jax"), ("jax.tree_util", "torch")])
def test_spec_is_a_pytree_whichever_is_imported_first(order, tree, other):
    printed = output_of(
        f"import sys, numpy, {order.format(tree)}\n"
        f"print(*{tree}.tree_leaves(attnhub.Spec(sinks=numpy.ones(1))), {other!r} in sys.modules)"
    )
    assert printed == ["[1.]", "False"]
