"""The wheel as pip installs it, where nobody calls enable()."""

import os
import re
import subprocess

import pytest

from tests.support import processes, wheels

PREAMBLE = """
    import sys, torch, torch.utils.cpp_extension
    def refuse(name, **_):
        raise RuntimeError(f"tried to compile {name}")
    torch.utils.cpp_extension.load = refuse
    from deepspeed.ops.adam import FusedAdam
    from tests.mock_device.session import mock_gpus

    def step():
        param = torch.ones(3)
        param.grad = torch.ones(3)
        with mock_gpus("gfx1100"):
            FusedAdam([param], lr=0.1).step()
        return round(param[0].item(), 6)
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    path = tmp_path_factory.mktemp("environment")
    wheels.install(path)
    return path


@pytest.fixture
def python(environment):
    """Runs code with torch, DeepSpeed and the mock at hand, unless it is to be `bare`."""
    packages = processes.runfile("*pypi/site-packages")
    programs = f"{packages.resolve().parents[2]}/bin:{os.environ['PATH']}"  # For ninja.

    def run(code, *, bare=False, check=True, **env):
        search_path = "" if bare else processes.path_without_opkiln()
        env = {"PYTHONPATH": search_path, "PATH": programs} | env
        return processes.python(code, env=env, check=check, interpreter=environment / "bin/python")

    return run


def test_deepspeed_is_served_and_reports_the_op_as_installed(python):
    child = python(f"""{PREAMBLE}
    print(step(), step())
    from deepspeed import env_report
    with mock_gpus("gfx1100"):
        env_report.op_report()
    """)
    assert "0.9 0.9" in child.stdout
    assert "CUTLASS" not in child.stdout
    installed = re.findall(r"^(\w+) \.+ \S*\[YES\].*\[OKAY\]", child.stdout, re.M)
    assert sorted(installed) == [
        "async_io",
        "cpu_adagrad",
        "cpu_adam",
        "cpu_lion",
        "cutlass_ops",
        "deepspeed_ccl_comm",
        "deepspeed_shm_comm",
        "evoformer_attn",
        "fp_quantizer",
        "fused_adam",
        "fused_lamb",
        "fused_lion",
        "inference_core_ops",
        "pin_memory",
        "quantizer",
        "ragged_device_ops",
        "ragged_ops",
        "random_ltd",
        "reflow_cpu_adam",
        "reflow_cpu_lion",
        "spatial_inference",
        "stochastic_transformer",
        "transformer",
        "transformer_inference",
        "utils",
    ]
    assert len(re.findall(r"^opkiln", child.stderr, re.M)) == 1


def test_the_variable_turns_the_hook_off(python):
    child = python(f"{PREAMBLE}\n    step()", check=False, OPKILN_DEEPSPEED="0")
    assert "tried to compile fused_adam" in child.stderr


def test_eight_processes_with_a_stale_lock_and_no_compiler_write_nothing(python, tmp_path):
    lock = tmp_path / "extensions" / "fused_adam" / "lock"
    lock.parent.mkdir(parents=True)
    lock.touch()
    tmp_path.chmod(0o555)
    child = python(
        f"""{PREAMBLE}
    import multiprocessing, os
    torch.optim.SGD([torch.ones(1)])

    def watched_step(_):
        effects = []
        def watch(event, args):
            writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
            if writes or event in ("os.mkdir", "subprocess.Popen", "fcntl.flock"):
                effects.append((event, args[0]))
        sys.addaudithook(watch)
        return step(), effects

    with multiprocessing.get_context("fork").Pool(8, maxtasksperchild=1) as pool:
        print(pool.map(watched_step, range(8), chunksize=1))
        """,
        HOME=str(tmp_path),
        PATH="",
        TORCH_EXTENSIONS_DIR=str(tmp_path / "extensions"),
    )
    assert str([(0.9, [])] * 8) in child.stdout
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [lock]


def test_start_up_imports_one_small_module(python):
    child = python(
        "import sys; print([name for name in sys.modules if 'opkiln' in name])", bare=True
    )
    assert child.stdout == "['_opkiln_autoload']\n"


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"opkiln/__init__.py": "1 / 0"}, "not serving DeepSpeed: ZeroDivisionError"),
        ({"deepspeed/git_version_info.py": ""}, "leaving deepspeed.git_version_info as it is"),
    ],
)
def test_the_import_of_deepspeed_survives_a_hook_that_fails(python, tmp_path, files, complaint):
    modules = {"deepspeed/__init__.py": "", "deepspeed/git_version_info.py": ""} | files
    for name, text in modules.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    child = python("import deepspeed.git_version_info", PYTHONPATH=str(tmp_path))
    assert complaint in child.stderr


def test_without_torch_the_error_says_which_to_install(python):
    child = python("import opkiln; print(opkiln.__version__); opkiln.optim", bare=True, check=False)
    assert re.fullmatch(r"\d+\.\d+\.\d+\n", child.stdout)
    assert re.search("opkiln needs torch.*for AMD, choose ROCm", child.stderr)


def test_the_command_is_installed(environment):
    # The inherited PYTHONPATH would put the checkout's opkiln in front of the installed one.
    env = {"PYTHONPATH": processes.runfile("*pypi/site-packages")}
    assert b"bench" in subprocess.check_output([environment / "bin/opkiln", "--help"], env=env)


def test_an_op_that_is_left_to_deepspeed_keeps_its_warnings(python):
    code = "from deepspeed.ops.op_builder.evoformer_attn import *; EvoformerAttnBuilder()"
    child = python(f"{code}.is_compatible(True)", OPKILN_DEEPSPEED_SKIP="evoformer_attn")
    assert "Unable to locate CUTLASS" in child.stdout
