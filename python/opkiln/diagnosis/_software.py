"""Findings about the wheel, torch, the runtime and DeepSpeed."""

from collections.abc import Iterator

from opkiln import _requirements
from opkiln._requirements import dotted, release
from opkiln.diagnosis._facts import Facts
from opkiln.diagnosis._finding import Finding, install_torch

_INSTALL_DEEPSPEED = 'python -m pip install --use-pep517 "deepspeed>={}"'.format(
    dotted(_requirements.OLDEST_DEEPSPEED)
)


def _vendor_to_install_for(facts: Facts) -> str:
    cards = sorted(facts.gpus, key=lambda gpu: (not gpu.has_driver, gpu.is_integrated))
    return cards[0].vendor if cards else facts.torch.build or "cpu"


def wheel(facts: Facts) -> Iterator[Finding]:
    reinstall = ["python -m pip install --force-reinstall --no-deps bazel-bin/wheel/opkiln-*.whl"]
    if damaged := facts.wheel.damaged:
        files = ", ".join(damaged[:3]) + f" and {len(damaged) - 3} more" * (len(damaged) > 3)
        yield Finding(
            "wheel-damaged",
            True,
            f"Missing or damaged in opkiln: {files}. Reinstall it.",
            reinstall,
        )
    if failure := facts.wheel.native_failure:
        yield Finding(
            "wheel-damaged",
            True,
            f"opkiln's native module does not load ({failure}). Reinstall it.",
            reinstall,
        )


def torch(facts: Facts) -> Iterator[Finding]:
    found, commands = facts.torch, install_torch(_vendor_to_install_for(facts))
    if found.version is None and found.failure:
        yield Finding("torch-broken", True, f"Importing torch failed: {found.failure}", commands)
    elif found.version is None:
        yield Finding(
            "torch-missing", True, "torch is not installed, and every op needs it.", commands
        )
    elif release(found.version) < _requirements.OLDEST_TORCH:
        oldest = dotted(_requirements.OLDEST_TORCH)
        yield Finding(
            "torch-old",
            True,
            f"torch {found.version} is too old. The oldest that works is {oldest}.",
            commands,
        )


def runtime(facts: Facts) -> Iterator[Finding]:
    build, loaded = facts.torch.build, facts.runtime
    # A runtime from before 4.2 counts differently, and then torch's word has to do.
    version = loaded.version if loaded.version and release(loaded.version) > (1, 0) else None
    version = version or (facts.torch.toolkit if build == "rocm" else None)
    if build == "rocm" and version and release(version) < _requirements.OLDEST_ROCM:
        text = (
            f"ROCm {dotted(release(version))} is too old for opkiln's code objects. The oldest that "
            f"works is {dotted(_requirements.OLDEST_ROCM)}. A newer ROCm build of torch brings its own."
        )
        yield Finding("runtime-old", True, text, install_torch("rocm"))
    if build == "cuda" and version and release(version) < _requirements.OLDEST_CUDA_DRIVER:
        text = (
            f"The NVIDIA driver supports CUDA {version}, too old for opkiln's code objects. The "
            f"oldest that works is {dotted(_requirements.OLDEST_CUDA_DRIVER)}, in driver 525. "
            "Install a newer one; on Ubuntu:"
        )
        yield Finding("runtime-old", True, text, ["sudo ubuntu-drivers install"])
    if build == "rocm" and len(loaded.libraries) > 1:
        text = (
            f"{len(loaded.libraries)} copies of the HIP runtime are loaded: "
            f"{' and '.join(loaded.libraries)}. Each rejects the other's streams, with error 709. "
            "Leave torch to load its own."
        )
        yield Finding("runtime-twice", True, text, ["unset LD_PRELOAD LD_LIBRARY_PATH"])


def is_deepspeed_too_old(facts: Facts) -> bool:
    return (0, 0) < release(facts.deepspeed.version or "") < _requirements.OLDEST_DEEPSPEED


def deepspeed(facts: Facts) -> Iterator[Finding]:
    found = facts.deepspeed
    if not found.installed:
        return
    if is_deepspeed_too_old(facts):
        oldest = dotted(_requirements.OLDEST_DEEPSPEED)
        yield Finding(
            "deepspeed-old",
            True,
            f"DeepSpeed {found.version} is too old. The oldest that works is {oldest}.",
            [_INSTALL_DEEPSPEED],
        )
        return

    is_off = _requirements.is_hook_turned_off(facts.variables)
    if is_off:
        text = "OPKILN_DEEPSPEED turns the hook off, so DeepSpeed compiles its own ops."
        yield Finding("hook-off", False, text, ["unset OPKILN_DEEPSPEED"])
    elif not found.autoloads:
        text = (
            "Python did not run opkiln.pth, as under PYTHONPATH or `pip install --target`, so "
            "DeepSpeed compiles its own ops. Call opkiln.deepspeed.enable() in your program, or "
            "install the wheel in this environment."
        )
        yield Finding(
            "hook-missing", True, text, ["python -m pip install bazel-bin/wheel/opkiln-*.whl"]
        )
    if facts.torch.failure or not facts.torch.version:
        return  # Then that is why DeepSpeed fails too.

    tested = _requirements.TESTED_DEEPSPEED
    install_tested = f"python -m pip install --use-pep517 deepspeed=={tested[-1]}"
    if found.failure:
        text = f"Importing DeepSpeed failed: {found.failure}"
        yield Finding(
            "deepspeed-broken", True, text, ["unset OPKILN_DEEPSPEED" if is_off else install_tested]
        )
    elif found.autoloads and not is_off and not found.hooked:
        yield Finding(
            "hook-misfit",
            True,
            f"opkiln's hook does not fit DeepSpeed {found.version}.",
            [install_tested],
        )
    elif (found.version or "").partition("+")[0] not in tested:
        text = (
            f"DeepSpeed {found.version} is served, but untested. The tests run {', '.join(tested)}."
        )
        yield Finding("deepspeed-untested", False, text, [install_tested])
    if (
        found.accelerator == "cpu"
        and any(gpu.torch_runs for gpu in facts.gpus)
        and "DS_ACCELERATOR" in facts.variables
    ):
        text = "DS_ACCELERATOR keeps DeepSpeed on the CPU, although a GPU works."
        yield Finding("deepspeed-on-cpu", False, text, ["unset DS_ACCELERATOR"])
