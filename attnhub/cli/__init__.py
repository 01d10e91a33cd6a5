"""The `attnhub` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from attnhub.cli import calls, machine
from attnhub.errors import SpecError, UnsupportedError

# Commands whose options belong to a package of their own.
_SUITES = {
    "conformance": ("attnhub_conformance", "check backends against a float64 oracle"),
    "bench": ("attnhub_bench", "time real models' attention calls beside other libraries"),
}
_INSTALLS = {"torch": "torch", "jax": "jax", "pytest": "conformance", "hypothesis": "conformance"}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 if the command was wrong or cannot run here."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words and words[0] in _SUITES:
            return int(importlib.import_module(_SUITES[words[0]][0]).main(words[1:]))
        args = _parser().parse_args(words)
        print(args.run(args))
        return 0
    except (SpecError, UnsupportedError, OSError) as error:
        print(f"attnhub {words[0]}: {error}", file=sys.stderr)
    except ModuleNotFoundError as error:
        if error.name not in _INSTALLS:
            raise
        print(f"attnhub {words[0]} needs {error.name}: pip install 'attnhub[{_INSTALLS[error.name]}]'", file=sys.stderr)
    return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="attnhub", description="One attention call, run by the fastest kernel.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False)

    info = command("info", "show the libraries, devices and backends found")
    info.add_argument("--markdown", action="store_true", help="print only a table of what built-in backends support")
    info.set_defaults(run=machine.info)

    explain = command("explain", "show who would run a call, who cannot, and why")
    calls.add_options(explain)
    explain.add_argument("--all", action="store_true", help="list every candidate")
    explain.set_defaults(run=calls.explain)

    tune = command("tune", "time every candidate for a call, and remember the results")
    calls.add_options(tune)
    tune.add_argument("--forward-only", action="store_true", help="do not tune for training")
    tune.set_defaults(run=calls.tune)

    for name, (_, summary) in _SUITES.items():
        command(name, summary)

    cache = command("cache", "show the tuning results and compiled kernels on disk")
    cache.add_argument("--clear-tuning", action="store_true", help="delete this user's tuning results, for all devices")
    cache.set_defaults(run=machine.cache)
    return parser
