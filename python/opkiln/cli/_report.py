"""`opkiln report`."""

import json

from absl import flags

from opkiln.cli import _flags
from opkiln.diagnosis import _facts, _report

FLAGS = flags.FlagValues()
_JSON = _flags.json(FLAGS)
_TIMEOUT = _flags.timeout(FLAGS, "torch, the GPUs or DeepSpeed")


def run() -> int:
    facts = _facts.gather(_TIMEOUT.value)
    print(json.dumps(_report.as_json(facts), indent=1) if _JSON.value else _report.as_text(facts))
    return int(any(finding.needs_fixing for finding in _report.findings(facts)))
