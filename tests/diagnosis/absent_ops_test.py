"""The report calls no op served that the installed DeepSpeed does not have."""

import os

import pytest

from opkiln import _catalog
from opkiln.diagnosis import _facts, _report
from tests.support import releases

NEWER = {"pin_memory", "reflow_cpu_adam", "reflow_cpu_lion"}
ABSENT = {"0.14.5": NEWER | {"utils"}, "0.17.5": NEWER, "0.20.3": {"sparse_attn"}}


@pytest.mark.parametrize("version", releases.DEEPSPEED)
def test_each_release(monkeypatch, tmp_path, version):
    (tmp_path / "sitecustomize.py").write_text("import _opkiln_autoload")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ['PYTHONPATH']}")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")  # It lists only a few of DeepSpeed's ops.
    monkeypatch.syspath_prepend(releases.site_packages(version))
    facts = _facts.gather(300)
    assert facts.deepspeed.version == version
    ops = _report.as_json(facts)["ops"]
    verdicts = {op.deepspeed_name: ops[op.deepspeed_name]["CPU"] for op in _catalog.OPS}
    unserved = {name: verdict for name, verdict in verdicts.items() if verdict != "served"}
    assert unserved == dict.fromkeys(ABSENT[version], "this DeepSpeed has no such op")
