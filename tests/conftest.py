import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.envs.fixtures import *  # noqa: F403

if "PYTEST_XDIST_WORKER" in os.environ:  # a worker has one core, and torch's threads would spin on the others
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """The tests' tolerances are those of float32 on a CPU, so only `-m gpu` sees a GPU."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def test_data():
    """The folder of benchmark data and real logs."""
    folder = os.environ.get("COPE_TEST_DATA")
    if not folder:
        pytest.skip("needs benchmark data: set COPE_TEST_DATA to its folder")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def _own_caches(tmp_path_factory):
    """No test reads or writes the user's caches, but for downloaded models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COPE_HOME", str(tmp_path_factory.mktemp("cope-home")))
        patch.delenv("ALFWORLD_DATA", raising=False)
        patch.delenv("APPWORLD_ROOT", raising=False)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With COPE_NO_SKIPS, as in CI, only a slow or GPU test may skip."""
    report = yield
    excused = item.get_closest_marker("gpu") or item.get_closest_marker("slow")
    if report.skipped and os.environ.get("COPE_NO_SKIPS") and not excused:
        report.outcome = "failed"
        report.longrepr = f"Skipped, which COPE_NO_SKIPS forbids: {report.longrepr}"
    return report
