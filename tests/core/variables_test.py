"""opkiln's environment variables are read as people type them, and a mistake in one is named."""

import pytest

from opkiln import _catalog, _requirements, _variables
from tests.support import processes


def messages(**variables):
    return [message for _, message in _variables.mistakes(variables)]


@pytest.mark.parametrize("name", ["OPKILN_DEEPSPEED", "OPKILN_IO_URING"])
def test_a_switch_is_on_or_off_or_named(name):
    off = ["0", "False", " OFF ", "no", "N", "disabled", '"0"', "0\r"]
    for value in [*off, "", "1", "TRUE", "on", "Yes"]:
        assert _requirements.is_turned_off(name, {name: value}) == (value in off)
        assert messages(**{name: value}) == []
    assert not _requirements.is_turned_off(name, {name: "flase"})
    assert messages(**{name: "flase"}) == [f"{name}='flase' is neither 0 nor 1, so it counts as 1."]


@pytest.mark.parametrize(
    ("value", "ops"),
    [
        ("FusedAdam, cpu_adam", {"fused_adam", "cpu_adam"}),
        ("FusedAdamBuilder DeepSpeedCPUAdam", {"fused_adam", "cpu_adam"}),
        ("['fused-lamb'; \"FUSED_LION\"]", {"fused_lamb", "fused_lion"}),
        ("deepspeed.ops.adam.FusedAdam:DS_BUILD_UTILS", {"fused_adam", "utils"}),
        ("DeepSpeedTransformerLayer,InferenceBuilder", {"transformer", "transformer_inference"}),
        ("GDSBuilder", {"gds", "async_io", "pin_memory"}),
        ("none", set()),
    ],
)
def test_an_op_goes_by_any_of_its_names(value, ops):
    assert _requirements.skipped_ops({"OPKILN_DEEPSPEED_SKIP": value}) == ops
    assert messages(OPKILN_DEEPSPEED_SKIP=value) == []


def test_no_two_ops_share_a_spelling():
    assert {each: _catalog.name_of(each) for each in _catalog.SPELLINGS} == _catalog.SPELLINGS
    assert _catalog.name_of("op_builder.RaggedOpsBuilder") == "ragged_device_ops"
    assert _catalog.name_of("DS_BUILD_RAGGED_OPS") == "ragged_ops"


def test_a_word_that_is_no_op_is_named_and_the_others_still_count():
    variables = {"OPKILN_DEEPSPEED_SKIP": "fused_adan,cpu_lion,all"}
    assert _requirements.skipped_ops(variables) == {"cpu_lion"}
    typo, everything = messages(**variables)
    assert typo.endswith("names no op that opkiln serves. Did you mean fused_adam?")
    assert everything.endswith("set OPKILN_DEEPSPEED=0.")


@pytest.mark.parametrize("value", ["*", "fused_*", "fused_adam.cpu_adam"])
def test_a_pattern_or_two_ops_in_one_word_is_named(value):
    assert _requirements.skipped_ops({"OPKILN_DEEPSPEED_SKIP": value}) == set()
    (message,) = messages(OPKILN_DEEPSPEED_SKIP=value)
    assert repr(value) in message


@pytest.mark.parametrize(
    "value",
    [
        "sdpa,transformers",
        " Transformers , SDPA,\r",
        "\ufeff'sdpa;transformers'",
        '["sdpa", "opkiln.transformers"]',
        "sdpa:transformers sdpa",
        "\u201csdpa\uff0c\u00a0transformers.\u201d",
    ],
)
def test_a_list_of_parts_is_read_however_it_is_separated(value):
    assert _requirements.enabled_parts({"OPKILN_ENABLE": value}) == {"sdpa", "transformers"}
    assert messages(OPKILN_ENABLE=value) == []


@pytest.mark.parametrize("value", ["", "0", "None", "off"])
def test_no_part_is_no_mistake(value):
    assert _requirements.enabled_parts({"OPKILN_ENABLE": value}) == set()
    assert messages(OPKILN_ENABLE=value) == []


@pytest.mark.parametrize("word", ["spda", "1", "all", "*", "sdpa=0", "-sdpa", "!sdpa", "no-sdpa"])
def test_a_word_that_is_no_part_is_named_and_the_others_still_count(word):
    variables = {"OPKILN_ENABLE": f"{word},transformers"}
    assert _requirements.enabled_parts(variables) == {"transformers"}
    hint = " Did you mean sdpa?" * (word == "spda")
    assert messages(**variables) == [
        f"OPKILN_ENABLE has {word!r}, but can name only sdpa, transformers and openfold.{hint}"
    ]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("OPKILN_DEEPSPED", "OPKILN_DEEPSPEED"),
        ("opkiln_deepspeed", "OPKILN_DEEPSPEED"),
        ("OPKLIN_DEEPSPEED", "OPKILN_DEEPSPEED"),
        ("OPKIN_DEEPSPEED_SKIP", "OPKILN_DEEPSPEED_SKIP"),
        ("OPKILN_SKIP_DEEPSPEED", "OPKILN_DEEPSPEED_SKIP"),
        ("OPKILN_SKIP", "OPKILN_DEEPSPEED_SKIP"),
        ("OPKILN_ENABLED", "OPKILN_ENABLE"),
        ("OPKILN_IOURING", "OPKILN_IO_URING"),
        ("OPKILN_CACHEDIR", "OPKILN_CACHE_DIR"),
    ],
)
def test_a_misspelt_variable_gets_the_nearest_name(typed, meant):
    assert messages(**{typed: "0"}) == [
        f"{typed} is set, but opkiln has no such variable. Did you mean {meant}?"
    ]


def test_a_variable_like_none_gets_the_list_and_those_of_others_nothing():
    (message,) = messages(OPKILN_VERBOSE="1", OPKILN_CACHE_DIR="a", OPTIND="1", OPENBLAS_X="1")
    assert message.startswith("OPKILN_VERBOSE is set, but opkiln reads only OPKILN_DEEPSPEED, ")


def test_the_warning_comes_once_and_start_up_imports_nothing_for_it():
    child = processes.python(
        """
        import os, sys
        before = set(sys.modules)
        import _opkiln_autoload
        assert set(sys.modules) - before <= {"_opkiln_autoload"}
        print("started", file=sys.stderr)
        import importlib.util
        importlib.util.find_spec("deepspeed")
        from opkiln import _variables
        _variables.warn()
        """,
        env={"OPKILN_DEEPSPEED": "0", "OPKILN_IO_URNIG": "0"},
    )
    assert child.stderr.splitlines() == [
        "started",
        "opkiln: OPKILN_IO_URNIG is set, but opkiln has no such variable. Did you mean "
        "OPKILN_IO_URING?",
    ]
