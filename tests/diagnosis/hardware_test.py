"""What the report makes of cards, devices and variables. Its advice is followed where it can be."""

import os
import shutil

import pytest

from tests.diagnosis.computer import CPU_TORCH, CUDA_TORCH
from tests.support.wheels import narrow_to

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"


@pytest.mark.parametrize(
    ("chip", "torch", "runtime"),
    [
        ("gfx1100", {}, "HIP 6.4, <path>/libamdhip64.so.7"),
        ("sm_90", CUDA_TORCH, "CUDA driver 12.8, <path>/libcuda.so.1"),
    ],
)
def test_a_computer_where_all_is_well(computer, chip, torch, runtime):
    computer.add_card(chip)
    computer.set_torch(**torch)
    report = computer.report()
    assert report.json["findings"] == []
    assert f"GPU 0      Card 1; chip {chip}, {chip} to the runtime; usable\n" in report.text
    assert f"Runtime    {runtime}\n" in report.text
    assert "DeepSpeed  0.20.3; hook active\n" in report.text
    assert report.json["instruction_set"] in ("avx512", "avx2", "baseline")
    ops = report.json["ops"]
    assert ops["fused_lamb"] == {"CPU": "served", f"GPU 0 ({chip})": "served"}
    assert ops["cpu_adam"] == {"CPU": "served"}
    assert set(ops["gds"].values()) == {"it needs NVIDIA's cuFile"}
    assert report.text.endswith("\nNothing needs fixing.")


@pytest.mark.parametrize("torch", [{}, CUDA_TORCH, CPU_TORCH], ids=["rocm", "cuda", "cpu"])
def test_no_gpu_is_no_fault(computer, torch):
    computer.set_torch(**torch)
    report = computer.report()
    assert (report.json["findings"], report.json["gpus"]) == ([], [])
    assert report.json["ops"]["fused_adam"] == {"CPU": "served"}


@pytest.mark.parametrize(
    ("chip", "torch", "saying", "backend"),
    [
        ("gfx1100", CUDA_TORCH, "is the NVIDIA build, which cannot use the gfx1100 GPU", "rocm7.2"),
        ("gfx1100", CPU_TORCH, "is the CPU build.*Install the ROCm build", "rocm7.2"),
        ("gfx1151", CUDA_TORCH, "cannot use the gfx1151 GPU", "rocm7.2"),
        ("sm_90", {}, "is the ROCm build, which cannot use the NVIDIA GPU", "auto"),
    ],
)
def test_the_wrong_build_of_torch(computer, chip, torch, saying, backend):
    computer.add_card(chip)
    computer.set_torch(**torch)
    report = computer.report()
    assert report.problems == ["torch-build"]
    assert report.commands("torch-build", saying)[-1].endswith(f"--torch-backend={backend}")


def test_a_laptops_graphics_are_no_reason_to_change_torch(computer):
    computer.add_card("gfx1103")
    computer.set_torch(**CPU_TORCH)
    report = computer.report()
    assert (report.problems, report.notes) == ([], ["torch-build"])
    computer.add_card("sm_90")
    computer.set_torch(**CUDA_TORCH)
    assert computer.report().json["findings"] == []


@pytest.mark.parametrize(
    ("chips", "aborts_with", "keep"),
    [
        (["gfx1100", "gfx1010"], ["gfx1010"], "0"),
        (["gfx1010", "gfx1100"], ["gfx1010"], "1"),
        (["gfx1010", "gfx1100"], ["gfx1010", "gfx1100"], "1"),
        (["gfx1100", "gfx1010", "gfx1100"], ["gfx1010"], "0,2"),
        (["gfx1100", "gfx1030", "gfx1100"], ["gfx1030", "gfx1100"], "0,2"),
    ],
)
def test_a_runtime_that_aborts_on_one_of_the_cards(computer, monkeypatch, chips, aborts_with, keep):
    for chip in chips:
        computer.add_card(chip)
    computer.set_torch(aborts_with=aborts_with)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0,1,2")
    report = computer.report()
    assert (report.problems, report.of_gpus("chip")) == (["runtime-crash"], chips)
    commands = report.commands(
        "runtime-crash",
        "starting the GPU runtime.*Assertion `err == hipSuccess' failed.*gfx1100 works",
    )
    assert commands == ["unset HIP_VISIBLE_DEVICES", f"export ROCR_VISIBLE_DEVICES={keep}"]
    computer.follow(commands)
    assert computer.report().json["findings"] == []


def test_a_card_that_cannot_be_opened_has_no_number(computer):
    computer.add_card("gfx906", usable=False)
    computer.add_card("gfx1010")
    computer.add_card("gfx1100")
    computer.set_torch(aborts_with=["gfx1010"])
    assert computer.report().commands("runtime-crash") == ["export ROCR_VISIBLE_DEVICES=1"]


@pytest.mark.parametrize("variable", ["ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"])
def test_another_jobs_card_is_neither_tried_nor_advised(computer, monkeypatch, variable):
    for chip in ("gfx1100", "gfx1100", "gfx1010"):
        computer.add_card(chip)
    computer.set_torch(aborts_with=["gfx1010"])
    monkeypatch.setenv(variable, "1,2")
    report = computer.report()
    assert report.of_gpus("was_tried_alone") == [False, True, True]
    assert report.commands("runtime-crash")[-1] == "export ROCR_VISIBLE_DEVICES=1"
    assert len(report.json["ops"]["fused_adam"]) == 4


def test_like_cards_that_are_slow_together_are_all_kept(computer):
    computer.add_card("gfx942")
    computer.add_card("gfx942")
    computer.set_torch(hangs=2)
    assert computer.report(seconds=10).commands("runtime-crash")[-1].endswith("--timeout=600")


@pytest.mark.parametrize("error", ["out of memory", "device(s) is/are busy or unavailable"])
def test_a_busy_card_is_no_reason_to_change_torch(computer, error):
    computer.add_card("sm_89")
    computer.set_torch(**CUDA_TORCH, error=f"CUDA error: {error}")
    report = computer.report()
    assert (report.problems, report.commands("gpu-busy")) == (["gpu-busy"], ["nvidia-smi"])


def test_advice_does_not_undo_other_advice(computer):
    computer.add_card("gfx90c")
    computer.add_card("sm_90")
    assert computer.report().problems == ["torch-build"]


@pytest.mark.parametrize(("container", "fix"), [(True, "--gpus=all"), (False, "drivers install")])
def test_an_nvidia_card_without_its_device_files(computer, container, fix):
    computer.add_card("sm_90", usable=False)
    computer.set_torch(**CUDA_TORCH)
    (computer.root / "dev/nvidiactl").unlink()
    if container:
        computer.touch(".dockerenv")
    report = computer.report()
    assert report.problems == ["device-access"]
    assert fix in report.commands("device-access")[0]


def test_wsl2_with_no_working_gpu(computer):
    computer.touch("dev/dxg")
    assert computer.report().problems == ["wsl-no-gpu"]
    computer.set_torch(**CUDA_TORCH)
    assert computer.report().notes == ["wsl-no-gpu"]


def test_a_runtime_that_hangs(computer):
    computer.add_card("gfx1100")
    computer.set_torch(hangs=True)
    report = computer.report(seconds=10)
    assert report.problems == ["runtime-crash"]
    assert report.commands("runtime-crash", "gave no answer in 10 s")[0].startswith(
        "AMD_LOG_LEVEL=3"
    )
    assert "An AMD GPU such as the RX 7900 XT; chip gfx1100; not usable" in report.text


@pytest.mark.parametrize(
    ("chip", "value", "code", "is_problem", "saying", "afterwards"),
    [
        ("gfx1031", "10.3.0", "right", False, "gfx1031 pose as gfx1030.*Keep it", "10.3.0"),
        ("gfx1031", "11.0.0", "wrong", True, "gfx1031 pose as gfx1100.*Do not keep", "10.3.0"),
        ("gfx1031", "10.3.2", "wrong", True, "pose as gfx1032.*no code either", "10.3.0"),
        ("gfx1100", "10.3.0", "wrong", True, "gfx1100 pose as gfx1030.*Do not keep", None),
        ("gfx1103", "11.0.0", "risky", True, "gfx1103 pose as gfx1100.*faults and hangs", "11.0.2"),
        ("gfx1100", "11.0.0", "needless", False, "gfx1100 pose as gfx1100.*Remove it", None),
        ("gfx1102", "11.0.3", "needless", False, "has code for gfx1102. Remove it", None),
        *[
            ("gfx1031", value, "malformed", True, "is malformed.*real chip is gfx1031", "10.3.0")
            for value in ("gfx1030", "10.3", "10.3.0 ", "'10.3.0'", "10.3.0\r", "9.0.a", "")
        ],
    ],
)
def test_the_override(computer, monkeypatch, chip, value, code, is_problem, saying, afterwards):
    computer.add_card(chip)
    monkeypatch.setenv(OVERRIDE, value)
    report = computer.report()
    assert f"override-{code}" in (report.problems if is_problem else report.notes)
    assert len(report.problems) <= 1
    computer.follow(report.commands(f"override-{code}", f"(?s)^{OVERRIDE}=.*{saying}"))
    assert os.environ.get(OVERRIDE) == afterwards
    assert computer.report().problems == []


def test_both_names_of_a_posing_card_are_shown(computer, monkeypatch):
    computer.add_card("gfx1103")
    monkeypatch.setenv(OVERRIDE, "11.0.0")
    assert "chip gfx1103, gfx1100 to the runtime" in computer.report().text


def test_one_override_does_not_suit_two_kinds_of_card(computer, monkeypatch):
    computer.add_card("gfx1100")
    computer.add_card("gfx1031")
    commands = computer.report().commands("torch-no-code")
    assert commands == [f"export {OVERRIDE}_2=10.3.0"]
    monkeypatch.setenv(OVERRIDE, "10.3.0")
    computer.follow(computer.report().commands("override-wrong", "gfx1100 pose as gfx1030"))
    computer.follow(commands)
    report = computer.report()
    assert (report.problems, report.of_gpus("runtime_chip")) == ([], ["gfx1100", "gfx1030"])


def test_an_integrated_gpu_before_the_card(computer):
    computer.add_card("gfx1036")
    computer.add_card("gfx1030")
    report = computer.report()
    assert report.of_gpus("integrated") == [True, False]
    assert report.json["ops"]["fused_adam"] == {
        "CPU": "served",
        "GPU 0 (gfx1036)": "torch has no code for it",
        "GPU 1 (gfx1030)": "served",
    }
    assert report.problems == ["integrated-gpu"]
    computer.follow(report.commands("integrated-gpu"))
    report = computer.report()
    assert (report.json["findings"], report.of_gpus("chip")) == ([], ["gfx1030", "gfx1036"])


@pytest.mark.parametrize(
    ("container", "device", "fault", "command"),
    [
        (True, "kfd", "missing", "docker run --device=/dev/kfd --device=/dev/dri ..."),
        (
            True,
            "kfd",
            "denied",
            "docker run --device=/dev/kfd --device=/dev/dri --group-add=4321 ...",
        ),
        (True, "renderD128", "missing", "docker run --device=/dev/kfd --device=/dev/dri ..."),
        (False, "kfd", "denied", 'sudo usermod -aG 4321 "$USER"'),
        (False, "renderD128", "denied", 'sudo usermod -aG 4321 "$USER"'),
        (False, "kfd", "missing", "sudo modprobe amdgpu"),
    ],
)
def test_a_device_file_that_is_missing_or_denied(
    computer, monkeypatch, container, device, fault, command
):
    computer.add_card("gfx1100", usable=False)
    if container:
        computer.touch(".dockerenv")
    if (device, fault) != ("renderD128", "missing"):
        computer.touch("dev/dri/renderD128")
    if fault == "denied":
        computer.denied.add(device)
        monkeypatch.setattr(os.stat_result, "st_gid", 4321)
    elif device == "kfd":
        (computer.root / "dev/kfd").unlink()
    report = computer.report()
    assert report.problems == ["device-access"]
    assert report.commands("device-access", device[:7]) == [command]


def test_a_container_that_sees_the_card_only_on_the_bus(computer):
    computer.add_card("gfx1100", usable=False)
    for hidden in ("dev", "sys/class"):
        shutil.rmtree(computer.root / hidden)
    computer.touch("run/.containerenv")
    assert computer.report().problems == ["device-access"]
    computer.set_torch(**CPU_TORCH)
    assert computer.report().problems == []


def test_a_card_that_this_wheel_has_no_code_for(computer, monkeypatch):
    computer.add_card("gfx1100")
    computer.add_card("gfx1201")
    narrow_to(monkeypatch, "gfx1100")
    report = computer.report()
    assert report.problems == ["wheel-no-code"]
    build, _ = report.commands("wheel-no-code", "^opkiln .* has no code for gfx1201")
    assert build == "tools/bazel build //:wheel --config=rocm --gfx=gfx1100,gfx1201"
    assert report.of_gpus("obstacle") == [None, "this wheel has no code for it"]


@pytest.mark.parametrize(
    ("chip", "torch", "fix"),
    [
        ("gfx1151", {}, "--torch-backend=rocm7.2"),
        ("gfx1151", {"hip": "7.2.1"}, "TheRock"),
        ("gfx1010", {}, "TheRock"),
        ("sm_70", CUDA_TORCH, "--torch-backend=cu126"),
    ],
)
def test_a_card_that_this_torch_has_no_code_for(computer, chip, torch, fix):
    computer.add_card(chip)
    computer.set_torch(**torch)
    report = computer.report()
    assert report.problems == ["torch-no-code"]
    assert report.commands("torch-no-code", f"^torch .* no code for {chip}")[-1].endswith(fix)


def test_a_card_that_neither_has_code_for(computer):
    computer.add_card("gfx803")
    assert computer.report().problems == ["torch-no-code", "wheel-no-code"]


@pytest.mark.parametrize(
    ("chips", "torch"), [(["gfx1010", "gfx1100"], {}), (["sm_70", "sm_90"], CUDA_TORCH)]
)
def test_such_a_card_is_hidden_beside_one_that_works(computer, chips, torch):
    for chip in chips:
        computer.add_card(chip)
    computer.set_torch(**torch)
    computer.follow(computer.report().commands("torch-no-code", "Hide it"))
    assert computer.report().json["findings"] == []


@pytest.mark.parametrize("wsl", [True, False])
def test_the_runtime_alone_is_enough(computer, monkeypatch, wsl):
    computer.add_card("gfx1201", in_sysfs=False)
    shutil.rmtree(computer.root / "sys")
    computer.touch("dev/dxg" if wsl else ".dockerenv")
    monkeypatch.setenv("PATH", "")
    report = computer.report()
    assert report.json["findings"] == []
    assert report.json["ops"]["fused_adam"]["GPU 0 (gfx1201)"] == "served"
    assert ("under WSL2" if wsl else "in a container") in report.text


@pytest.mark.parametrize(("value", "problems"), [("", []), ("3", ["gpus-hidden"])])
def test_a_variable_that_hides_every_card(computer, monkeypatch, value, problems):
    computer.add_card("gfx1100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    report = computer.report()
    assert report.problems == problems
    assert report.commands("gpus-hidden") == ["unset CUDA_VISIBLE_DEVICES"]
