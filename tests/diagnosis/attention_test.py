"""The report says for each card whether torch has fused attention, and how to get opkiln's."""

from tests.support.wheels import narrow_to

HOW = "OPKILN_ENABLE=sdpa or opkiln.sdpa.enable() switches on opkiln's"


def test_each_card_has_its_own_line(computer, monkeypatch):
    computer.add_card("gfx942")
    computer.add_card("gfx906")
    narrow_to(monkeypatch, "gfx942")
    report = computer.report()
    lines = [
        f"torch has fused attention; {HOW} where torch's does not apply",
        "torch has no fused attention; opkiln's is not usable: this wheel has no code for it",
    ]
    assert f"Attention  GPU 0 (gfx942): {lines[0]}\n" in report.text
    assert f"Attention  GPU 1 (gfx906): {lines[1]}\n" in report.text
    assert report.of_gpus("torch_fuses_attention") == [True, False]
    assert report.of_gpus("attention") == lines


def test_torch_is_asked_and_the_lack_is_no_fault(computer):
    computer.add_card("gfx942")
    computer.set_torch(fuses_attention_on=[])
    report = computer.report()
    assert report.of_gpus("attention") == [f"torch has no fused attention; {HOW}"]
    assert (report.json["format"], report.json["findings"]) == (1, [])


def test_the_variable_counts_only_where_python_runs_the_hook(computer, monkeypatch, tmp_path):
    computer.add_card("gfx942")
    monkeypatch.setenv("OPKILN_ENABLE", "SDPA, transfomers")
    report = computer.report()
    assert "fused attention; OPKILN_ENABLE switches on opkiln's" in report.text
    assert report.json["variables"] == {"OPKILN_ENABLE": "SDPA, transfomers"}
    assert report.commands("variable-misspelt", "Did you mean transformers")
    (tmp_path / "start/sitecustomize.py").write_text("")
    assert "without opkiln.pth, only opkiln.sdpa.enable()" in computer.report().text


def test_nothing_is_claimed_of_a_card_that_torch_fails_on(computer):
    computer.add_card("gfx942")
    computer.set_torch(fails_on=["gfx942"])
    report = computer.report()
    assert report.of_gpus("torch_fuses_attention") == report.of_gpus("attention") == [None]
    assert "Attention" not in report.text
