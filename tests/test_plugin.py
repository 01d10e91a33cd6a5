"""Plugins as their authors and users meet them: installed, broken, and the FlashAttention-4 example."""

import dataclasses
import importlib
import re
import subprocess
import sys
import sysconfig
import tomllib
import types
import venv
from pathlib import Path

import pytest
import torch
from dispatch_toys import install, output, python, qkv  # noqa: F401

import attnhub
from attnhub import Spec, masks
from attnhub.dispatch import capabilities
from attnhub.dispatch.registry import registry
from attnhub.plugin import Device, reasons_against
from attnhub.spec.check import for_backward

ROOT = Path(__file__).parent.parent
GUIDE = dict(re.findall(r"```(toml|python)\n(.*?)```", (ROOT / "docs/plugins.md").read_text("utf-8"), re.DOTALL))


def test_the_guides_plugin_is_installed_discovered_tuned_chosen_and_conforming(tmp_path):
    source, home = tmp_path / "attnhub-plain", tmp_path / "environment"
    source.mkdir()
    (source / "pyproject.toml").write_text(GUIDE["toml"])
    (source / "attnhub_plain.py").write_text(GUIDE["python"])
    venv.create(home, symlinks=True)
    paths = {name: Path(path) for name, path in sysconfig.get_paths("venv", {"base": home, "platbase": home}).items()}
    executable = paths["scripts"] / "python"
    (paths["purelib"] / "outer.pth").write_text("\n".join(path for path in sys.path if path))
    (pip,) = (Path(importlib.import_module("ensurepip").__file__).parent / "_bundled").glob("pip-*.whl")
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    subprocess.run([executable, pip / "pip", "install", *options, source], check=True)
    code = """
    import sys, torch, attnhub
    from attnhub.cli import main

    assert attnhub.backends()["plain"][0].passes == {"forward"}
    spec, (q, k, v) = attnhub.Spec(softcap=30.0), torch.randn(3, 1, 16, 2, 16)
    assert attnhub.explain(spec, q, k, v).forward == "portable"
    assert main("tune --cpu --sq 16 --hq 2 --d 16 --dtype float32 --softcap 30 --forward-only".split()) == 0
    report = attnhub.explain(spec, q, k, v)
    assert (report.forward, report.choices["forward"].basis, report.backward) == ("plain", "tuned", "portable"), report
    assert torch.equal(attnhub.attention(spec, q, k, v), attnhub.attention(spec, q, k, v, backend="plain"))
    sys.exit(main("conformance --backend plain --framework torch --device cpu --jobs 1".split()))
    """
    assert "plain" in output(python(code, executable=executable))
    assert "plain" not in attnhub.backends()


@pytest.fixture
def discover(tmp_path, monkeypatch):
    """Puts packages on the path, each from its source, and has the registry look again."""

    def discover(**sources):
        for name, source in sources.items():
            (tmp_path / f"plugin_{name}.py").write_text(source)
            (info := tmp_path / f"plugin_{name}-1.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: plugin_{name}\nVersion: 1\n")
            (info / "entry_points.txt").write_text(f"[attnhub]\n{name} = plugin_{name}\n")
        monkeypatch.syspath_prepend(tmp_path)
        registry.cache_clear()

    yield discover
    registry.cache_clear()
    for name in [name for name in sys.modules if name.startswith("plugin_")]:
        del sys.modules[name]


def variant(name, old="", new=""):
    return GUIDE["python"].replace('"plain"', f'"{name}"').replace(old, new)


BROKEN = {
    "crash": ("raise OSError('no driver')", "OSError: no driver"),
    "exit": ("raise SystemExit(3)", "SystemExit"),
    "syntax": ("def (", "SyntaxError"),
    "version": (variant("version", "api_version = 1", "api_version = 2"), "API version 2"),
    "repeat": (variant("portable"), "'portable' is already in use"),
    "twin": (variant("good"), "'good' is already in use"),
    "half": (variant("half", "[Plain()]", "[Plain(), 7]"), "must return instances"),
    "unmarked": (variant("unmarked", "@hookimpl"), "offers no backend"),
    "feature": (variant("feature", '"softcap",', '"softcaps",'), "Unknown features ['softcaps']"),
    "files": (variant("files", "api_version = 1", "api_version = 1; measurements = 'a'"), "list of pathlib.Path"),
}


def test_broken_plugins_are_reported_once_and_break_nothing_else(discover):
    discover(good=variant("good"), **{name: source for name, (source, _) in BROKEN.items()})
    with pytest.warns(RuntimeWarning) as caught:
        listed = attnhub.backends()
        outs = [attnhub.attention(Spec(), *qkv(), backend=name) for name in (None, "portable", "good")]
        report = attnhub.explain(Spec(), *qkv())
    (warning,) = caught
    for name, (_, reason) in BROKEN.items():
        assert reason in listed[name]
        assert reason in str(warning.message)
        assert reason in report.rejected[name][0]
        with pytest.raises(attnhub.UnsupportedError, match=re.escape(reason)):
            attnhub.attention(Spec(), *qkv(), backend=name)
    assert type(registry().backends["portable"]).__module__ == "attnhub.backends.portable"
    torch.testing.assert_close(outs[1:], outs[:1] * 2)


def test_a_broken_plugin_named_like_a_backend_does_not_hide_it(discover):
    discover(native="1 / 0")
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        assert "ZeroDivisionError" in attnhub.backends()["native (plugin)"]
    assert attnhub.explain(Spec(), *qkv(), backend="native").forward == "native"


def test_a_missing_package_is_a_reason_and_no_failure(discover):
    discover(needy=variant("needy", "passes=", 'packages={"absent.module": "pip install absent"}, passes='))
    assert attnhub.backends()["needy"] == "needs absent.module: pip install absent"


@pytest.fixture
def fa4(monkeypatch):
    folder = ROOT / "examples/attnhub-fa4"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(capabilities, "_installed", lambda module: True)
    entry = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["entry-points"]["attnhub"]["fa4"]
    (backend,) = importlib.import_module(entry).attnhub_backends()
    return backend


def test_the_fa4_example_uses_only_the_plugin_api_and_declares_hopper(fa4):
    source = Path(sys.modules[type(fa4).__module__].__file__).read_text()
    assert set(re.findall(r"(?:from|import) (attnhub\S*)", source)) == {"attnhub.plugin"}

    def reasons(arch, align):
        spec = Spec(mask=masks.causal(), align=align)
        problem = attnhub.explain(spec, *qkv(8, 16, d=64, dtype=torch.bfloat16)).problem
        problem = dataclasses.replace(problem, device=Device("cuda", "", arch, 132))
        return [reasons_against(fa4.capabilities, one) for one in (problem, for_backward(problem, dlse=True))]

    assert reasons("sm90", "end") == [[], []]
    assert reasons("sm80", "end") == [["does not run on sm80"]] * 2
    assert reasons("sm90", "start") == [["does not support align_start"]] * 2


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_the_fa4_example_passes_layout_scale_and_window_on(fa4, layout, monkeypatch):
    """FlashAttention-4 needs a GPU, so the portable backend stands in, under its signatures and conventions."""

    def flash_spec(scale, left, right):
        return Spec(mask=masks.window(left, right), align="end", scale=scale)

    def forward(q, k, v, *, softmax_scale, window_size, return_lse):
        return attnhub.attention(flash_spec(softmax_scale, *window_size), q, k, v, return_lse=return_lse)

    def backward(q, k, v, out, dout, lse, *, softmax_scale, window_size_left, window_size_right, dlse):
        spec = flash_spec(softmax_scale, window_size_left, window_size_right)
        return attnhub.attention_backward(spec, q, k, v, out, lse, dout, dlse)[:3]

    stand_in = types.SimpleNamespace(flash_attn_func=forward, _flash_attn_bwd=backward)
    for name in ("flash_attn", "flash_attn.cute", "flash_attn.cute.interface"):
        monkeypatch.setitem(sys.modules, name, stand_in)
    spec = Spec(layout=layout, mask=masks.sliding_window(5), align="end", scale=0.3)
    inputs = [x.transpose(1, 2) if layout == "bhsd" else x for x in qkv(8, 16)]
    problem = attnhub.explain(spec, *inputs, return_lse=True).problem
    out, lse = attnhub.attention(spec, *inputs, return_lse=True)
    torch.testing.assert_close(fa4.forward(problem, None)(*inputs, ()), (out, lse))
    residuals = (out, lse, out.cos(), lse.sin())
    gradients = fa4.backward(for_backward(problem, dlse=True), None)(*inputs, (), *residuals)
    torch.testing.assert_close(gradients, attnhub.attention_backward(spec, *inputs, *residuals))
