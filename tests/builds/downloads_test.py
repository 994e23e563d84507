"""The real conda client, against a mirror on loopback that misbehaves."""

import http.server
import threading

import pytest

from toolchains.packages import cache, conda

LOCK = conda.lock_path("pybind11")
(PACKAGE,) = conda.read_lock(LOCK)
HEADER = "include/pybind11/pybind11.h"


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    """Gives the list of faults, one for each request. Once it is empty, the mirror is sound."""
    archive, faults = conda._archive(PACKAGE).read_bytes(), []
    conda.rattler()  # From the real cache.

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fault = faults.pop(0) if faults else None
            self.send_response(200)
            if fault != "cut short with no length":
                self.send_header("Content-Length", str(len(archive)))
            self.end_headers()
            bodies = {None: archive, "changed": archive[:-1] + b"!"}
            self.wfile.write(bodies.get(fault, archive[:1000]))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("OPKILN_CONDA_CHANNEL", f"http://127.0.0.1:{server.server_port}/channel")
        monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield faults
        server.shutdown()


def test_a_download_cut_short_is_tried_again(mirror, tmp_path):
    mirror += ["cut short", "cut short with no length"]
    conda.unpack(LOCK, tmp_path / "repository")
    assert (tmp_path / "repository" / HEADER).is_file()
    assert mirror == []


@pytest.mark.parametrize("fault", ["changed", "cut short", "cut short with no length"])
def test_a_lasting_fault_is_refused_by_name_and_leaves_nothing(mirror, tmp_path, fault):
    mirror += [fault] * 99
    with pytest.raises(cache.FetchError, match=PACKAGE.file_name):
        conda.unpack(LOCK, tmp_path / "repository")
    assert not (tmp_path / "repository").exists()
    mirror.clear()
    conda.unpack(LOCK, tmp_path / "repository")
    assert (tmp_path / "repository" / HEADER).is_file()
