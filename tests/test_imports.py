"""What importing attnhub loads, seen from fresh interpreters."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import attnhub

HEAVY = {"torch", "jax", "jaxlib", "triton", "jax_triton", "cutlass", "tvm_ffi", "transformers", "diffusers"}
PACKAGE = Path(attnhub.__file__).parent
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


def imported_by(paths):
    """The modules from outside the standard library."""
    imported = set()
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add("." * node.level + (node.module or ""))
    return {name for name in imported if name.split(".")[0] not in sys.stdlib_module_names}


def test_every_library_but_those_looked_for_first_is_a_dependency():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    required = {line.partition(">")[0].replace("-", "_") for line in project["dependencies"]}
    imported = {name.split(".")[0] for name in imported_by(PACKAGE.glob("**/*.py"))}
    assert imported - HEAVY - {"attnhub"} <= required


def test_spec_imports_nothing_that_comes_after_it():
    outside = imported_by([*PACKAGE.glob("spec/**/*.py"), *(PACKAGE / f"{name}.py" for name in PUBLIC)])
    assert {".".join(name.split(".")[:2]) for name in outside} == {"attnhub.errors", "attnhub.spec", "numpy"}


@pytest.mark.parametrize("order", ["attnhub, {}", "{}, attnhub"])
@pytest.mark.parametrize(("tree", "other"), [("torch.utils._pytree", "jax"), ("jax.tree_util", "torch")])
def test_spec_is_a_pytree_whichever_is_imported_first(order, tree, other):
    printed = output_of(
        f"import sys, numpy, {order.format(tree)}\n"
        f"print(*{tree}.tree_leaves(attnhub.Spec(sinks=numpy.ones(1))), {other!r} in sys.modules)"
    )
    assert printed == ["[1.]", "False"]
