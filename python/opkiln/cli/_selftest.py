"""`opkiln selftest`."""

import dataclasses
import json
import sys

from absl import flags

from opkiln import _terminal, _variables
from opkiln.cli import _flags
from opkiln.diagnosis import _facts, _report
from opkiln.selftest import _rows

FLAGS = flags.FlagValues()
_JSON = _flags.json(FLAGS)
_TIMEOUT = _flags.timeout(FLAGS, "one family on one device")


def _line(row: _rows.Row) -> str:
    result = f"{_terminal.good('ok')}      {len(row.errors)} checks"
    if row.failure:
        result = f"{_terminal.bad('FAILED')}  {row.failure}"
    return f"{row.family:<15}{row.device:<18}{row.seconds:5.1f} s  {result}"


def run() -> int:
    _variables.warn()
    output = sys.stderr if _JSON.value else sys.stdout
    facts = _facts.gather(_TIMEOUT.value, with_deepspeed=False)
    gpus = {gpu.label: f"cuda:{gpu.index}" for gpu in facts.gpus if gpu.index is not None}
    rows = []
    for row in _rows.run({"CPU": "cpu"} | gpus, _TIMEOUT.value) if facts.torch.version else ():
        print(_line(row), file=output, flush=True)
        rows.append(row)

    failed = sum(row.failure is not None for row in rows)
    problems = [each for each in _report.findings(facts) if each.needs_fixing]
    # With a card that could not be reached, passing on the CPU must not look like success.
    passed = not failed and bool(gpus or not problems)
    summary = f"{len(rows) - failed} passed, {failed} failed." + " No GPU was tested." * (not gpus)
    if problems:
        summary += f" {problems[0].text.rstrip('.')}. `opkiln report` gives the fix."
    print(summary, file=output)
    if _JSON.value:
        machine = _report.as_json(facts)
        del machine["deepspeed"], machine["ops"]  # The self-test does not probe DeepSpeed.
        ordered = sorted(rows, key=lambda row: (row.device, row.family))
        results = {"format": 1, "passed": passed, "rows": [*map(dataclasses.asdict, ordered)]}
        print(json.dumps(results | {"machine": machine}, indent=1))
    return int(not passed)
