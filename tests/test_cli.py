"""The attnhub command."""

import sys
import types
from pathlib import Path

import pytest
from dispatch_toys import install, measured, output, python  # noqa: F401

from attnhub.cli import main
from attnhub.dispatch import store

CALL = "--cpu --b 2 --sq 12 --hq 4 --hk 2 --d 8 --dtype float32"


@pytest.fixture
def run(capsys):
    def run(words, status=0):
        try:
            assert main(words.split()) == status
        except SystemExit as stop:
            assert stop.code == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_help_lists_the_commands_and_imports_no_framework():
    code = """
    import runpy, sys
    try:
        runpy.run_module("attnhub", run_name="__main__")
    finally:
        assert not {"torch", "jax", "triton"} & set(sys.modules)
    """
    text = output(python(code, "--help"))
    assert all(name in text for name in ("info", "explain", "tune", "conformance", "bench", "cache"))


def test_info_names_libraries_devices_and_backends(run):
    text = run("info")
    assert all(part in text for part in ("torch 2.", "torch: 1 x cpu", "\n  portable\n", "every feature"))


def test_the_docs_hold_the_support_table(run):
    page = (Path(__file__).parents[1] / "docs" / "backends.md").read_text()
    assert f"\n\n{run('info --markdown')}\n" in page, "paste in what `attnhub info --markdown` prints"


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_explain_reads_every_option(run, framework):
    options = "--sk 20 --dv 4 --packed --sliding-window 3 --align end --softcap 9 --sinks --deterministic --return-lse"
    call, uses, forward, *_ = run(f"explain {CALL} {options} --framework {framework}").splitlines()
    assert call.endswith(f"packed float32 b=2 sq=24 sk=40 hq=4 hk=2 d=8 d_v=4, from {framework} on cpu")
    features = "align_end, deterministic, grouped_heads, lse, packed, sinks, softcap, unequal_head_sizes, window"
    assert uses.endswith(features)
    assert "portable" in forward and "(estimate)" in forward


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize(
    ("options", "features"),
    [
        (
            "--page-size 8 --packed --causal --dtype bfloat16 --cache-dtype float8_e4m3fn",
            {"paged", "fp8_cache", "scales"},
        ),
        ("--dtype float8_e4m3fn", {"float8_e4m3fn", "scales"}),
    ],
)
def test_explain_takes_pages_and_fp8(run, framework, options, features):
    assert features <= set(run(f"explain {CALL} --sk 20 {options} --framework {framework}").replace(",", "").split())


def test_tune_takes_a_paged_fp8_cache(run):
    assert "(tuned on this machine)" in run(f"tune {CALL} --page-size 5 --dtype float16 --cache-dtype float8_e4m3fn")


def test_explain_takes_no_memory_for_a_huge_call(run):
    assert "sq=500000000" in run("explain --cpu --sq 500000000 --hq 64 --d 128")


def test_tune_then_explain_then_cache(run, tmp_path, monkeypatch):
    (kernel := tmp_path / "triton" / "hash").mkdir(parents=True)
    (kernel / "kernel.cubin").write_bytes(bytes(200_000))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(kernel.parent))
    assert run(f"tune {CALL} --causal").count("(tuned on this machine)") == 4
    assert run(f"explain {CALL} --causal").count("(tuned on this machine)") == 2
    (path,) = store.files()
    store.save(measured({}, wrong=["toy"]))
    path.write_bytes(before := path.read_bytes() + b"damage\n")
    text = run("cache")
    assert all(part in text for part in ("3 passes tuned on cpu", "came from toy", "1 lines are", "1 entries, 0.2 MB"))
    assert "unrecognized arguments" in run("cache --clear", 2)
    assert path.read_bytes() == before
    assert "Deleted 1 file of" in run("cache --clear-tuning")
    assert "tuned on" not in run("cache") + run(f"explain {CALL} --causal")
    assert (kernel / "kernel.cubin").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "required: COMMAND"),
        ("explain --sq 0 --hq 1 --d 8", "--sq: must be positive"),
        (f"explain {CALL} --hk 3", "does not divide"),
        (f"explain {CALL} --sk 20 --causal", "align="),
        (f"explain {CALL} --cache-dtype float8_e4m3fn", "16-bit q"),
        (f"explain {CALL} --sk 100000000 --page-size 1", "200000000 pages"),
        (f"explain {CALL} --softcap nan", "softcap"),
        (f"explain {CALL} --packed --b 99999999999999999999", "too large"),
        (f"tune {CALL} --backend absent", "There is no backend 'absent'"),
        (f"tune {CALL} --backend native --sinks", "does not support sinks"),
    ],
)
def test_a_wrong_command_names_its_cause(run, words, cause):
    assert cause in run(words, 2)


@pytest.mark.parametrize("suite", ["conformance", "bench"])
def test_a_suite_gets_its_options_and_sets_the_status(run, monkeypatch, suite):
    assert f"usage: attnhub {suite}" in run(f"{suite} --help")
    monkeypatch.setitem(sys.modules, f"attnhub_{suite}", types.SimpleNamespace(main=len))
    assert main([suite, "--one", "two", "three"]) == 3


def test_a_missing_framework_names_its_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    assert "pip install 'attnhub[jax]'" in run(f"explain {CALL} --framework jax", 2)
