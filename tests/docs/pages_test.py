"""Holds the manual to the code, and to the measurements that it is made from."""

import importlib
import re
from pathlib import Path

import pytest

import opkiln
from opkiln import _catalog, _code_objects
from opkiln.bench import _chart, _results, _table
from tests.docs import digests
from tests.docs.manual import PAGES, ROOT

RESULTS = ROOT / "docs" / "benchmarks"


def measured(name):
    return _results.from_json(name, (RESULTS / name).read_bytes())


def test_the_cards_are_those_of_the_architecture_table():
    rows = _code_objects.manifest().architectures
    table = "".join(f"| {row.cards} | `{name}` |\n" for name, row in rows.items())
    assert PAGES["docs/install.md"].endswith(f"---|\n{table}"), f"It should end with:\n{table}"


def test_the_table_of_ops_is_the_catalog():
    rows = [
        (op.deepspeed_name, "GPU and CPU" if op.gpu_families else "CPU", op.purpose)
        for op in _catalog.OPS
    ]
    rows += [(name, "No", why[0].upper() + why[1:]) for name, why in _catalog.NOT_SERVED.items()]
    table = "".join("| `{}` | {} | {} |\n".format(*row) for row in rows)
    assert f"---|\n{table}\n" in PAGES["docs/deepspeed.md"], f"It should hold:\n{table}"


@pytest.mark.parametrize("name", ["h100.json", "epyc.json"])
def test_the_benchmarks_are_the_saved_results(name):
    results = measured(name)
    assert f"`{results.command}`" in PAGES["docs/benchmarks.md"]
    assert _table.whole(results) in PAGES["docs/benchmarks.md"]


def test_the_short_tables_are_made_from_the_saved_results():
    layers, quantizers = measured("h100-layers.json"), measured("h100-quantizers.json")
    small = [each for each in layers.comparisons if not each.limit]
    tables = digests.by_width(layers, quantizers), digests.times(small, "on_host", "Microseconds")
    for text in (layers.command, quantizers.command, *tables):
        assert text in PAGES["docs/benchmarks.md"], f"It should hold:\n{text}"


def test_the_figures_of_offload_are_the_saved_results():
    results = measured("epyc-transfers.json")
    disk = [each for each in results.comparisons if "all-reduce" not in each.work]
    sums = [each for each in results.comparisons if each not in disk]
    tables = (
        digests.times(disk, "in_a_loop", "Milliseconds"),
        digests.times(sums, "in_a_loop", "Microseconds"),
    )
    for text in (results.command, *tables, _table.footer(results)):
        assert text in PAGES["docs/offload.md"], f"It should hold:\n{text}"


def test_the_chart_is_drawn_from_the_saved_results(tmp_path):
    _chart.write(measured("h100.json"), tmp_path / "h100.svg")
    drawn, shown = (
        re.findall(r">([^<]+)</text>", (folder / "h100.svg").read_text())
        for folder in (tmp_path, RESULTS)
    )
    assert len(drawn) > 20
    assert drawn == shown


def test_every_finding_is_explained():
    sources = (Path(opkiln.__file__).parent / "diagnosis").glob("*.py")
    pattern = r'(?:problem\(|note\(|Finding\(|return )\s*"(\w+(?:-\w+)+)"'
    codes = {code for source in sources for code in re.findall(pattern, source.read_text())}
    explained = set(re.findall(r"`([a-z]+(?:-[a-z]+)+)`", PAGES["docs/troubleshooting.md"]))
    assert codes == explained


@pytest.mark.parametrize("command", ["report", "selftest", "bench"])
def test_every_flag_is_explained(command):
    _, rest = PAGES["docs/commands.md"].split(f"## `opkiln {command}")
    explained = set(re.findall(r"--(\w+)", rest.partition("\n## ")[0])) - {"help"}
    assert explained == set(importlib.import_module(f"opkiln.cli._{command}").FLAGS)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", PAGES[page])
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / name if name else ROOT / page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert anchor in ["", *anchors], f"{name}#{anchor}"
