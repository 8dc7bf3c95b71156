import pytest

from scfast import devices
from scfast.engine import backend
from scfast.engine.runtime import Runtime


@pytest.fixture(scope="session", autouse=True)
def _gpu():
    if backend.load().gpu_name() is None or devices.gpu_name() is None:
        pytest.skip("the back end or CuPy sees no GPU")


@pytest.fixture(autouse=True)
def _skip_selftest_subprocess(monkeypatch):
    """It would run for every new shape, and these tests should fail on a faulty kernel."""
    monkeypatch.setenv("SCFAST_SELFTEST", "off")


@pytest.fixture(scope="session")
def runtime():
    return Runtime(backend.load(), "cuda", "fused")


@pytest.fixture(scope="session")
def cupy():
    return pytest.importorskip("cupy")
