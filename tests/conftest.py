import os

import pytest

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")  # for the tests of sharding


@pytest.fixture(autouse=True, scope="session")
def _private_tuning_store(tmp_path_factory):
    """No test reads or writes the tuning results of whoever runs the tests, or follows their choice of backend."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTNHUB_CACHE_DIR", os.fspath(tmp_path_factory.mktemp("attnhub")))
        patch.delenv("ATTNHUB_BACKEND", raising=False)
        patch.delenv("ATTNHUB_TUNE", raising=False)
        yield


@pytest.fixture
def quick_compiles():
    """XLA would spend far longer on optimising a tiny program than it takes to run."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def pytest_collection_modifyitems(items):
    """Mosaic's interpreter takes seconds a case, so unless cases are asked for, `test_pallas.py` stands in for them."""
    if "ATTNHUB_CONFORMANCE" not in os.environ:
        jobs = (getattr(item, "callspec", None) and item.callspec.params.get("job") for item in items)
        items[:] = [item for item, job in zip(items, jobs, strict=True) if getattr(job, "backend", "") != "pallas"]
