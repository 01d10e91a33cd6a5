"""The store of tuning results loses nothing."""

import json
import os
import shutil
from pathlib import Path

import pytest
from dispatch_toys import Toy, install, measured, new_process, output, python, qkv  # noqa: F401

import attnhub
from attnhub.dispatch import measurement, store
from attnhub.dispatch.profile import Profile
from attnhub.plugin import Device

VERSION_1 = Path(__file__).parent / "data" / "tuning-format-1.jsonl"
WRITER = """
    import sys
    from attnhub.dispatch import store
    from attnhub.dispatch.measurement import Measurement, encode
    from attnhub.dispatch.profile import Profile
    from attnhub.plugin import Device

    def line(writer, n):
        profile = Profile("forward", "float32", 8, 8, 1, 1, writer + 1, n + 1, 1, 1, False, ())
        return encode(Measurement(Device("cpu"), "torch", {}, profile, {f"toy {n}": 1.0 for n in range(400)}, {}))

    path = store._path(Device("cpu"))
"""


def contents():
    (path,) = store.files()
    return measurement.read(path)


def basis(**sizes):
    choice = attnhub.explain(attnhub.Spec(), *qkv(**sizes)).choices["forward"]
    return choice.basis, choice.exact


def test_eight_processes_write_at_once():
    code = f"""{WRITER}
    print(flush=True)
    sys.stdin.read()
    for n in range(20):
        store._append(path, line(int(sys.argv[1]), n))
    """
    writers = [python(code, writer) for writer in range(8)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
        writer.stdin = None
    for writer in writers:
        output(writer)
    measurements, skipped = contents()
    assert (len({one.profile for one in measurements}), skipped) == (160, 0)


def test_a_writer_killed_in_mid_line_with_the_lock_held_costs_only_its_own_line():
    store.save(measured({"native": 1}, sq=10))
    writer = python(f"""{WRITER}
    import os, resource, signal
    # The kernel stops the write part way, and the process is then killed on the spot.
    signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    import filelock
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 100,) * 2)
    store._append(path, line(0, 0))
    """)
    writer.communicate(timeout=600)
    assert writer.returncode == -9
    assert not store.files()[0].read_bytes().endswith(b"\n")
    store.save(measured({"native": 1}, sq=20))
    measurements, skipped = contents()
    assert ([one.profile.q_len for one in measurements], skipped) == ([10, 20], 1)


def altered(**changes):
    line = json.loads(VERSION_1.read_bytes().splitlines()[0])
    line["problem"] |= changes.pop("problem", {})
    return json.dumps(line | changes).encode()


DAMAGE = {
    "bytes": bytes(range(256)) * 4,
    "zeros": bytes(4096),
    "other JSON": b'[]\n7\nnull\n{"format": 1}',
    "deep JSON": b"[" * 100_000,
    "a later format": altered(format=2),
    "a bad time": b"\n".join(altered(times={"native": time}) for time in (0, -1, "1", float("nan"), 10**400)),
    "a bad size": b"\n".join(altered(problem={"hk": size}) for size in (0, 1.5, None, 3, 10**400)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_skipped_and_kept_and_costs_no_other_result(damage):
    store.save(measured({"native": 1}, sq=10))
    (path,) = store.files()
    path.write_bytes(before := DAMAGE[damage] + b"\n" + path.read_bytes() + DAMAGE[damage])
    new_process()
    store.save(measured({"native": 1}, sq=20))
    new_process()
    assert basis(sq=10) == basis(sq=20) == ("tuned", True)
    assert len(contents().measurements) == 2
    assert path.read_bytes().startswith(before)


def test_a_read_only_home_is_read_and_new_results_last_the_process(tmp_path):
    """Root may write anywhere, so the process reaches the store from within it and then becomes nobody."""
    store.save(measured({"native": 1}, sq=10))
    (path,) = store.files()
    before = path.read_bytes()
    code = """
    import os, sys, warnings, torch, attnhub, filelock, platformdirs
    def call(action, sq, **options):
        x = torch.zeros(1, sq, 2, 16)
        return action(attnhub.Spec(), x, x, x, **options).choices["forward"].exact
    torch.set_num_threads(int(sys.argv[2]))
    call(attnhub.tune, 5)
    os.chdir(sys.argv[1])
    os.environ["ATTNHUB_CACHE_DIR"] = "."
    if os.getuid() == 0:
        os.setuid(65534)
    with warnings.catch_warnings(record=True) as caught:
        print(call(attnhub.explain, 10), call(attnhub.tune, 500), call(attnhub.explain, 500))
    print(*(warning.message for warning in caught), sep="\\n")
    """
    locked = [tmp_path / "cache", path.parent, *path.parent.iterdir()]
    for one in locked:
        one.chmod(0o555)
    try:
        cores = contents().measurements[0].device.cores
        lines = output(python(code, locked[0], cores, ATTNHUB_CACHE_DIR=str(tmp_path / "other"))).splitlines()
    finally:
        for one in locked:
            one.chmod(0o755)
    assert lines[0] == "True True True"
    (warning,) = lines[1:]
    assert "cannot save tuning results" in warning and "Permission denied" in warning
    assert path.read_bytes() == before


def test_a_folder_that_cannot_exist_gives_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ATTNHUB_CACHE_DIR", str(tmp_path / "file"))
    with pytest.warns(RuntimeWarning, match="Set ATTNHUB_CACHE_DIR"):
        store.save(measured({"native": 1}))
    assert basis() == ("tuned", True)


def test_the_default_folder_is_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("ATTNHUB_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert store.folder().is_relative_to(tmp_path)
    assert store.folder().parts[-2:] == ("attnhub", "tuning")


@pytest.mark.parametrize(
    "change",
    [
        {"versions": {"torch": "1.0"}},
        {"versions": {"triton": "1.0"}},
        {"versions": {"cutlass": "1.0"}},
        {"versions": {"backend:native": "0"}},
        {"framework": "jax"},
        {"device": Device("cpu", cores=(os.cpu_count() or 1) + 1)},
    ],
)
def test_results_for_another_device_or_version_are_kept_but_not_used(change):
    store.save(measured({"native": 1})._replace(**change))
    new_process()
    assert basis() == ("estimate", False)
    assert len(contents().measurements) == 1


def test_results_outlive_a_plugin_and_later_ones_replace_only_what_they_timed():
    store.save(measured({"native": 1, "portable": 2, "gone": 0.5})._replace(versions={"backend:gone": "1"}))
    store.save(measured({"native": 3}))
    new_process()
    ranking = attnhub.explain(attnhub.Spec(), *qkv()).rankings["forward"]
    assert [(choice.label, choice.microseconds) for choice in ranking.choices] == [("portable", 2), ("native", 3)]


def test_format_1_still_opens(monkeypatch):
    """The file is what format 1 wrote. It must never change."""
    store.folder().mkdir(parents=True)
    shutil.copy(VERSION_1, store.folder() / "cpu.jsonl")
    measurements, skipped = contents()
    assert (len(measurements), skipped) == (3, 0)
    monkeypatch.setattr(store, "versions_of", lambda *_: {"torch": "2.11.0+cu130"})
    profile = Profile("forward", "float32", 32, 32, 4, 4, 2, 100, 100, 50, False, ("causal",))
    guesses = store.tuned(Device("cpu"), "torch").guess(profile, 1, {"native": 1, "portable": 1}, 0)
    assert guesses == {"native": (231.7, True), "portable": (1501, True)}
