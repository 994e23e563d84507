"""Puts the facts and the conclusions together, as JSON and as text."""

import dataclasses
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from opkiln import _catalog, _code_objects, _requirements, _terminal
from opkiln.diagnosis import _hardware, _software, _verdict
from opkiln.diagnosis._facts import Facts, Wheel
from opkiln.diagnosis._finding import Finding
from opkiln.diagnosis._system import Gpu

_SERVED = "served"


def findings(facts: Facts) -> list[Finding]:
    """Returns problems before notes, and causes before effects. Identical findings are merged."""
    parts = (
        _software.wheel,
        _software.torch,
        _software.runtime,
        _hardware.findings,
        _software.variables,
        _software.deepspeed,
    )
    unique = {finding.text: finding for part in parts for finding in part(facts)}
    return sorted(unique.values(), key=lambda finding: not finding.needs_fixing)


def _is_damaged(wheel: Wheel, op: _catalog.Op, gpu: Gpu | None) -> bool:
    if wheel.native_failure or not wheel.version:
        return True
    chips = _code_objects.runnable_on(gpu.runtime_chip) if gpu and gpu.runtime_chip else []
    needed = {f"_code/{chip}/{family}" for chip in chips for family in op.gpu_families}
    return any(path.rpartition(".")[0] in needed for path in wheel.damaged)


def _why_not_served(facts: Facts, op: _catalog.Op, gpu: Gpu | None) -> str | None:
    deepspeed = facts.deepspeed
    torch_release = _requirements.release(facts.torch.version or "")
    skipped = _requirements.skipped_ops(facts.variables)
    reasons = {
        "the wheel is damaged": _is_damaged(facts.wheel, op, gpu),
        "there is no working torch": not facts.torch.version,
        "torch is too old": torch_release < _requirements.OLDEST_TORCH,
        (gpu and _verdict.obstacle(facts, gpu)) or "": True,
        "DeepSpeed is not installed": not deepspeed.installed,
        "DeepSpeed is too old": _software.is_deepspeed_too_old(facts),
        "DeepSpeed does not import": deepspeed.failure,
        "this DeepSpeed has no such op": op.deepspeed_name in deepspeed.absent_ops,
        "the hook is not active": not deepspeed.hooked,
        "OPKILN_DEEPSPEED_SKIP names it": op.deepspeed_name in skipped,
    }
    return next((reason for reason, holds in reasons.items() if reason and holds), None)


def _ops(facts: Facts) -> dict[str, dict[str, str]]:
    """Returns, by op and then by device, either `served` or the reason why it is not."""
    gpus: dict[str, Gpu | None] = {gpu.label: gpu for gpu in facts.gpus}
    table = {
        op.deepspeed_name: {
            label: _why_not_served(facts, op, gpu) or _SERVED
            for label, gpu in ({"CPU": None} | (gpus if op.gpu_families else {})).items()
        }
        for op in _catalog.OPS
    }
    return table | {
        name: dict.fromkeys(
            ["CPU", *gpus], _catalog.NOT_SERVED.get(name, "opkiln does not have it")
        )
        for name in facts.deepspeed.ops
        if name not in table
    }


def _attention(facts: Facts, gpu: Gpu) -> str | None:
    """Says whether torch has fused attention on a GPU that it runs on, and how to get opkiln's."""
    if gpu.torch_fuses_attention is None:
        return None
    if gpu.torch_fuses_attention:
        torchs, ours = "torch has fused attention", "opkiln's where torch's does not apply"
    else:
        torchs, ours = "torch has no fused attention", "opkiln's"
    if obstacle := _verdict.obstacle(facts, gpu):
        return f"{torchs}; opkiln's is not usable: {obstacle}"
    if "sdpa" in _requirements.enabled_parts(facts.variables):
        if facts.deepspeed.autoloads:
            return f"{torchs}; OPKILN_ENABLE switches on {ours}"
        return f"{torchs}; without opkiln.pth, only opkiln.sdpa.enable() switches on {ours}"
    return f"{torchs}; OPKILN_ENABLE=sdpa or opkiln.sdpa.enable() switches on {ours}"


def as_json(facts: Facts) -> dict[str, Any]:
    report: dict[str, Any] = {"format": 1, **dataclasses.asdict(facts)}
    for gpu, entry in zip(facts.gpus, report["gpus"], strict=True):
        entry |= {"integrated": gpu.is_integrated, "obstacle": _verdict.obstacle(facts, gpu)}
        entry["attention"] = _attention(facts, gpu)
    return report | {"ops": _ops(facts), "findings": [*map(dataclasses.asdict, findings(facts))]}


def _gpu_line(facts: Facts, gpu: Gpu) -> str:
    name = gpu.name or {"rocm": "An AMD GPU", "cuda": "An NVIDIA GPU"}[gpu.vendor]
    table = _code_objects.manifest().architectures if facts.wheel.version else {}
    if not gpu.name and (row := table.get(gpu.chip or "")):
        name += f" such as the {row.cards.partition(',')[0]}"
    obstacle = _verdict.obstacle(facts, gpu)
    return (
        f"{name}{', integrated' * gpu.is_integrated}; chip {gpu.chip or 'unknown'}"
        + f", {gpu.runtime_chip} to the runtime" * bool(gpu.runtime_chip)
        + (f"; not usable: {obstacle}" if obstacle else "; usable")
    )


def _summary(facts: Facts) -> Iterator[tuple[str, str]]:
    wheel, torch, runtime, deepspeed = facts.wheel, facts.torch, facts.runtime, facts.deepspeed
    yield "opkiln", f"{wheel.version or 'damaged'}, for {' '.join(wheel.architectures) or 'no GPU'}"
    places = ", in a container" * facts.system.container + ", under WSL2" * facts.system.wsl
    yield "Python", facts.python + places
    if torch.build:
        made_for = f" for {torch.toolkit}: {' '.join(torch.architectures)}" * bool(torch.toolkit)
        yield "torch", f"{torch.version}, the {_verdict.BUILD_NAMES[torch.build]} build{made_for}"
    else:
        yield "torch", "does not import" if torch.failure else "not installed"
    library = runtime.library or next(iter(runtime.libraries), None)
    kind = "HIP" if torch.build == "rocm" else "CUDA driver"
    loaded = f"{kind} {runtime.version or 'of unknown version'}, {library}"
    yield "Runtime", loaded if library else "none loaded"
    for gpu in facts.gpus:
        yield "GPU" + f" {gpu.index}" * (gpu.index is not None), _gpu_line(facts, gpu)
    if not facts.gpus:
        yield "GPU", "none"
    for gpu in facts.gpus:
        if attention := _attention(facts, gpu):
            yield "Attention", f"{gpu.label}: {attention}"
    yield "CPU", f"{facts.processor}; {facts.instruction_set or 'no'} kernels"
    if files := facts.files:
        reason = f", as {files.why_no_io_uring}" * bool(files.why_no_io_uring)
        limit = files.memlock_bytes
        lockable = "any memory" if limit is None else f"{limit // 1024} KiB"
        yield "Offload", f"through {files.engine}{reason}; {lockable} may be locked"
    hook = "hook active" if deepspeed.hooked else "hook not active"
    state = "does not import" if deepspeed.failure else hook
    described = f"{deepspeed.version or 'unknown version'}; {state}"
    yield "DeepSpeed", described if deepspeed.installed else "not installed"
    for name, value in facts.variables.items():
        yield "Variable", f"{name}={value}"


def _op_lines(facts: Facts) -> Iterator[str]:
    """Yields the table of ops. Ops with the same verdicts share their lines, and so do devices."""
    alike: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for name, verdicts in _ops(facts).items():
        alike.setdefault(tuple(verdicts.items()), []).append(name)
    for pairs, names in alike.items():
        yield _wrap("  ", ", ".join(names))
        for verdict in dict.fromkeys(verdict for _, verdict in pairs):
            devices = ", ".join(label for label, each in pairs if each == verdict)
            yield _wrap("    ", f"{devices}: {'not served, as ' * (verdict != _SERVED)}{verdict}")


def _wrap(lead: str, text: str, width: int | None = None) -> str:
    """Wraps text for a terminal, but not in a pipe, for grep's sake. Drops control characters."""
    text = re.sub(r"\x1b\[[0-9;]*\w|[\x00-\x1f\x7f]", " ", text)
    indent = " " * (width or len(lead))
    lines = textwrap.wrap(
        text, _terminal.width() - len(indent), break_long_words=False, break_on_hyphens=False
    )
    return lead + f"\n{indent}".join(lines)


def as_text(facts: Facts) -> str:
    lines = [_wrap(f"{heading:<11}", text) for heading, text in _summary(facts)]
    known = len(_catalog.OPS) + len(_catalog.NOT_SERVED)
    lines += ["", f"DeepSpeed's ops: opkiln serves {len(_catalog.OPS)} of {known}"]
    lines += [*_op_lines(facts), ""]
    found = findings(facts)
    for finding in found:
        lead = _terminal.bad("Problem:") + " " if finding.needs_fixing else "Note:    "
        lines += [
            _wrap(lead, finding.text, width=9),
            *(f"    {each}" for each in finding.commands),
            "",
        ]
    problems = sum(finding.needs_fixing for finding in found)
    lines.append(f"{problems} to fix." if problems else _terminal.good("Nothing needs fixing."))
    return "\n".join(lines)
