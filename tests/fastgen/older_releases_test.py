"""The engine's tests again on older releases, each in a process of its own."""

import pytest

from tests.support import processes

FILES = "tests/fastgen/models_test.py", "tests/fastgen/put_test.py"


@pytest.mark.parametrize(
    ("releases", "lacking"),
    [
        ({"transformers": "4.52.4"}, "exaone or windows"),
        ({"deepspeed": "0.17.5"}, "exaone"),
        # Its Qwen2-MoE reads another width, and its FP6 layer is float16 alone. Both raise.
        (
            {"transformers": "4.52.4", "deepspeed": "0.14.5"},
            "exaone or windows or phi3 or phi4 or qwen2_moe or (fp6 and llama)",
        ),
    ],
    ids=str,
)
def test_the_models_that_the_releases_have(releases, lacking, tmp_path):
    processes.pytest_on_releases(releases, tmp_path, *FILES, "-k", f"not ({lacking})")
