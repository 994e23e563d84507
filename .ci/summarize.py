"""Prints each step's time and counts the test cases, from the folder that .ci/run has filled."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree


def _reports(folder: Path) -> Iterator[Path]:
    """bazel-testlogs also keeps the reports of earlier runs, so Bazel's events name this run's."""
    yield from folder.glob("*.xml")
    for events in folder.glob("*.json"):
        for event in map(json.loads, events.read_text().splitlines()):
            if "testSummary" in event:
                package, name = event["id"]["testSummary"]["label"].removeprefix("//").split(":")
                yield Path("bazel-testlogs", package, name, "test.xml")


def main() -> None:
    folder = Path(sys.argv[1])
    steps = [line.split("\t") for line in (folder / "steps").read_text().splitlines()]
    cases = [case for path in _reports(folder) for case in ElementTree.parse(path).iter("testcase")]
    # Nothing here may skip, so a skip is a failure.
    failed = sum(
        any(child.tag in ("failure", "error", "skipped") for child in case) for case in cases
    )
    failed_steps = sum(status != "0" for status, _, _ in steps)
    for status, seconds, command in steps:
        print(f"{'ok' if status == '0' else 'FAILED':6} {seconds:>5} s  {command}")
    print(f"{'':6} {sum(int(seconds) for _, seconds, _ in steps):5} s  in all")
    print(f"{len(cases) - failed} passed, {failed or failed_steps} failed")
    sys.exit(1 if failed or failed_steps or not cases else 0)


if __name__ == "__main__":
    main()
