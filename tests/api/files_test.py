"""The files that 0.1.0 wrote can be read, and what read its JSON can read today's."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import opkiln.deepspeed
from tests.api import program
from tests.diagnosis.computer import Computer

SAVED = Path(__file__).with_name("saved") / "0.1.0"
KEYED_BY_DATA = "variables", "errors"


def saved(command):
    return json.loads((SAVED / f"{command}.json").read_text())


def output_of(*arguments):
    command = [sys.executable, "-m", "opkiln", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def shape(value, path=""):
    """Yields the path of each value, and again with its type unless it is null."""
    yield path
    if value is not None:
        yield f"{path}: {type(value).__name__}"
    if isinstance(value, list):
        for each in value:
            yield from shape(each, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith(KEYED_BY_DATA):
        for key, each in value.items():
            yield from shape(each, f"{path}.{key}")


def lost(old, new):
    return sorted(set(shape(old)) - set(shape(new)))


def test_a_key_that_goes_or_changes_its_type_is_seen():
    old = {"rows": [{"gone": None, "changed": 1, "kept": None}]}
    new = {"rows": [{"changed": "1", "kept": 1, "added": 1}]}
    assert lost(old, new) == [".rows[].changed: int", ".rows[].gone"]


def test_the_report_has_the_keys_that_it_had(tmp_path, monkeypatch):
    computer = Computer(tmp_path, monkeypatch)
    computer.add_card("gfx1100")
    old, new = saved("report"), computer.report().json
    assert lost(old, new) == []
    assert new["format"] == old["format"]
    assert new["findings"][0]["code"] == old["findings"][0]["code"]
    assert {name: new["ops"][name] for name in old["ops"]} == old["ops"]


def test_the_selftest_has_the_keys_that_it_had():
    command = [sys.executable, "-m", "opkiln", "selftest", "--json"]
    # Its status depends on whether this machine has a card that cannot be used.
    new = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    old = saved("selftest")
    assert lost(old, new) == []
    assert new["format"] == old["format"]
    assert ("lion", "CPU") in [(row["family"], row["device"]) for row in new["rows"]]


def test_saved_timings_are_printed_and_keep_their_keys():
    old, flag = saved("bench"), f"--load={SAVED / 'bench.json'}"
    new, table = json.loads(output_of("bench", flag, "--json")), output_of("bench", flag)
    assert lost(old, new) == []
    assert new["format"] == old["format"]
    for before, after in zip(old["comparisons"], new["comparisons"], strict=True):
        assert table.count(f"| {before['work']} ") == len(before["timings"])
        for timing, loaded in zip(before["timings"], after["timings"], strict=True):
            assert timing.items() <= loaded.items()


def test_an_offloaded_tensor_is_read_back_and_written_the_same(tmp_path):
    opkiln.deepspeed.enable()
    from deepspeed.ops.op_builder import AsyncIOBuilder

    handle, tensor = AsyncIOBuilder().load().aio_handle(), torch.empty(1100)
    old = shutil.copyfile(SAVED / "offloaded.bin", tmp_path / "old")
    handle.sync_pread(tensor, str(old))
    torch.testing.assert_close(tensor, program.values(1100))
    handle.sync_pwrite(tensor, str(tmp_path / "new"))
    assert (tmp_path / "new").read_bytes() == old.read_bytes()
