"""Holds the manual to the code, and to the measurements that it is made from."""

import collections
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import opkiln
from opkiln import _catalog, _code_objects, _requirements
from opkiln.bench import _chart, _results, _table
from opkiln.diagnosis import _torch_builds
from tests.docs import digests
from tests.docs.manual import PAGES, ROOT

RESULTS = ROOT / "docs" / "benchmarks"
SAVED = sorted(path.name for path in RESULTS.glob("*.json"))
assert len(SAVED) >= 5
BENCHMARKS = PAGES["docs/benchmarks.md"]


def measured(name):
    return _results.from_json(name, (RESULTS / name).read_bytes())


def assert_in_benchmarks(*texts):
    for text in texts:
        assert BENCHMARKS.count(text) == 1, f"It should hold, once:\n{text}"


def test_the_readme_lists_every_page():
    _, table = PAGES["README.md"].split("\n## Manual\n")
    listed = re.findall(r"^\| \[[^]]+\]\(([^)]+)\) \|", table, re.M)
    assert sorted(listed) == sorted(PAGES.keys() - {"README.md"})


def test_the_changelog_and_the_examples_have_this_version():
    release = opkiln.__version__.partition("+")[0]
    assert re.findall(r"^## (.*)", PAGES["CHANGELOG.md"], re.M)[0] == release
    for page in ("docs/building.md", "docs/install.md"):
        assert set(re.findall(r"`v?(\d+\.\d+\.\d+)[+`]", PAGES[page])) == {release}


def test_the_status_page_names_the_tested_releases_of_deepspeed():
    (row,) = re.findall(r"^\| DeepSpeed \|.*", PAGES["docs/status.md"], re.M)
    assert set(re.findall(r"\d+\.\d+\.\d+", row)) == set(_requirements.TESTED_DEEPSPEED)


def builds_of_torch(chip):
    """Returns the cells for PyTorch's own build and for AMD's, as the report knows them."""
    if chip.startswith("sm_"):
        return f"`{_torch_builds.cuda_backend([chip])}` |"
    pytorchs = f"`rocm{_requirements.dotted(_torch_builds.PYTORCHS_ROCM)}`"
    pytorchs = pytorchs if _torch_builds.is_in_pytorchs_rocm(chip) else "None"
    amds = f"`{_torch_builds.amds_requirement([chip])}`"
    return f"{pytorchs} | {amds if _torch_builds.is_in_amds(chip) else 'None'}"


def test_the_cards_are_those_of_the_architecture_table():
    rows = _code_objects.manifest().architectures
    table = "".join(
        f"| {row.cards} | `{name}` | {builds_of_torch(name)} |\n" for name, row in rows.items()
    )
    assert PAGES["docs/install.md"].endswith(f"---|\n{table}"), f"It should end with:\n{table}"


def test_the_table_of_ops_is_the_catalog():
    rows = [
        (op.deepspeed_name, "GPU and CPU" if op.gpu_families else "CPU", op.purpose)
        for op in _catalog.OPS
    ]
    rows += [(name, "No", why[0].upper() + why[1:]) for name, why in _catalog.NOT_SERVED.items()]
    table = "".join("| `{}` | {} | {} |\n".format(*row) for row in rows)
    assert f"---|\n{table}\n" in PAGES["docs/deepspeed.md"], f"It should hold:\n{table}"


@pytest.mark.parametrize("name", SAVED)
def test_each_saved_run_is_named_with_its_command_and_machine(name):
    results = measured(name)
    unwrapped = " ".join(BENCHMARKS.split())
    for text in (f"`{name}`", f"{results.command} ```", _table.header(results)):
        assert text in unwrapped


@pytest.mark.parametrize("name", SAVED)
def test_the_rows_that_the_page_leaves_out_can_be_printed(name):
    results = measured(name)
    command = [sys.executable, "-m", "opkiln", "bench", f"--load={RESULTS / name}"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed == f"{_table.whole(results)}\n"
    for each in results.comparisons:
        assert printed.count(f"| {each.work} ") >= len(each.timings)


def test_the_tables_of_optimizers_are_made_from_the_saved_results():
    h100 = measured("h100.json").comparisons
    parts = [[each for each in h100 if word in each.work] for word in ("large", "small", "CPU")]
    assert sum(map(len, parts)) == len(h100)
    assert_in_benchmarks(*map(digests.steps, [*parts, measured("epyc.json").comparisons]))


def test_the_tables_of_row_ops_are_made_from_the_saved_results():
    assert_in_benchmarks(
        digests.by_width(measured("h100-layers.json").comparisons),
        digests.by_shape(measured("h100-general.json").comparisons),
    )


def test_the_tables_of_small_calls_are_made_from_the_saved_results():
    kinds = collections.defaultdict(list)
    for each in measured("h100-calls.json").comparisons:
        kinds[each.work.startswith("served"), each.floor is None].append(each)
    assert_in_benchmarks(*(digests.race(rows, "Microseconds") for rows in kinds.values()))


def test_the_tables_of_layers_and_models_are_made_from_the_saved_results():
    models = measured("h100-models.json").comparisons
    tables = [[each for each in models if word in each.work] for word in ("Evoformer", "BERT")]
    tables += [measured(f"h100-{name}.json").comparisons for name in ("generation", "hybrid")]
    assert_in_benchmarks(*(digests.race(rows, "Milliseconds", in_parts=True) for rows in tables))


def test_the_tables_of_attention_are_made_from_the_saved_results():
    results = measured("h100-attention.json")
    decode, sparse, small = (
        [each for each in results.comparisons if word in each.work]
        for word in ("decode", "sparse", "4x64x")
    )
    assert_in_benchmarks(
        digests.rates(results, "full|causal"),
        digests.rates(results, "packed|window|soft cap"),
        digests.shares_of_causal(results),
        digests.shares_of_limit(decode),
        digests.race(sparse, "Milliseconds", in_parts=True),
        digests.race(small, "Microseconds"),
    )


def test_the_figures_of_training_are_made_from_the_saved_results():
    results = measured("h100-training.json")
    assert_in_benchmarks(*digests.training(results))
    step = results.comparisons[0]
    (note,) = (each for each in results.notes if each.startswith(f"{step.work}, peak GiB"))
    for timing in step.timings:
        (peak,) = re.findall(rf"{timing.contender} (\d+\.\d+)", note)
        assert f"| {timing.in_a_loop:.0f} ms | {peak} GiB |" in PAGES["README.md"]


def test_the_figures_of_fastgen_and_reflow_are_made_from_the_saved_results():
    assert_in_benchmarks(
        digests.generation(*measured("h100-fastgen.json").comparisons, 64 * 128),
        digests.race(measured("h100-reflow.json").comparisons, "Milliseconds"),
    )


def test_the_tables_of_fp6_and_experts_are_made_from_the_saved_results():
    fp6, grouped, routing = (
        [each for each in measured("h100-products.json").comparisons if word in each.work]
        for word in ("FP6", "grouped", "experts")
    )
    assert_in_benchmarks(
        digests.race(fp6, "Microseconds"),
        *(digests.times(grouped, field, "Microseconds") for field in ("on_gpu", "replayed")),
        digests.times(routing, "on_gpu", "Microseconds"),
    )


def test_the_figures_of_offload_are_the_saved_results():
    results = measured("epyc-transfers.json")
    disk = [each for each in results.comparisons if "all-reduce" not in each.work]
    sums = [each for each in results.comparisons if each not in disk]
    assert_in_benchmarks(
        digests.times(disk, "in_a_loop", "Milliseconds"),
        digests.times(sums, "in_a_loop", "Microseconds"),
        _table.footer(results),
    )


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
