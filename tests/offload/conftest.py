import pytest

from opkiln.offload import _engines


@pytest.fixture(params=["io_uring", "threads"])
def engine(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    """Child processes get it too."""
    monkeypatch.setenv("OPKILN_IO_URING", "1" if request.param == "io_uring" else "0")
    if request.param == "io_uring" and (reason := _engines.why_no_io_uring()):
        pytest.skip(reason)
    return str(request.param)
