"""The suite as tests: `pytest --pyargs attnhub_conformance`.

ATTNHUB_CONFORMANCE holds the command line's options for choosing cases, such as "--backend triton --tier full".
"""

import argparse
import os
import shlex
from collections.abc import Iterator
from typing import NoReturn

import pytest

from attnhub_conformance.job import Job
from attnhub_conformance.report import describe_failure
from attnhub_conformance.selection import add_options, select
from attnhub_conformance.worker import Worker

__all__ = ["test_conforms", "worker"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        pytest.fail(f"ATTNHUB_CONFORMANCE: {message}", pytrace=False)


_parser = _Parser(add_help=False)
add_options(_parser)
_options = _parser.parse_args(shlex.split(os.environ.get("ATTNHUB_CONFORMANCE", "")))
_selection = select(_parser, _options)


@pytest.fixture(scope="module")
def worker() -> Iterator[Worker]:
    process = Worker(_options.timeout)
    yield process
    process.stop()


@pytest.mark.parametrize("job", _selection.jobs, ids=lambda job: f"{job.framework}-{job.backend}-{job.case.name}")
def test_conforms(worker: Worker, job: Job) -> None:
    worker.send(job)
    outcome = worker.receive()
    if outcome.status == "skipped":
        pytest.skip(outcome.message)
    if outcome.wrong:
        pytest.fail("\n".join([*describe_failure(job, outcome, _selection.tier), "", outcome.traceback]), pytrace=False)
