"""Launches the kernels of warpgroup_probe.cu from a plan, which is what encodes tensor maps."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from opkiln import _placement
from opkiln._core import planning, structs
from opkiln._core.kernel import Kernel
from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import TensorSpec

HEIGHT = 128
_THREADS = 384
_SHARED_BYTES = 132 << 10

Triple = tuple[int, int, int]


class Form(NamedTuple):
    """What a kernel's name says."""

    dtype: torch.dtype
    left: str
    right: str
    width: int
    depth: int  # The terms in each step.

    @classmethod
    def of(cls, name: str) -> "Form":
        dtype, left, right, width, depth = name.split("_")
        return cls(getattr(torch, dtype), left, right, int(width), int(depth))


def _struct(type: str, **fields: structs.Field) -> structs.Field:
    return structs.Field(type, "", 0, fields)


def _scalar(format: str, offset: int) -> structs.Field:
    return structs.Field("", format, offset, {})


def _tensor_map(start: int) -> structs.Field:
    axes = {
        name: _struct("Axis", stride=_scalar("Q", at), size=_scalar("I", at + 8))
        for name, at in zip(
            ("rows", "third", "fourth", "fifth"), range(start + 16, start + 80, 16), strict=True
        )
    }
    return _struct(
        "TensorMap",
        address=_scalar("P", start),
        columns=_scalar("I", start + 8),
        **axes,
        box_rows=_scalar("I", start + 80),
        box_columns=_scalar("I", start + 84),
    )


# The core library states the layouts of the wheel's kernels alone.
_WORDS = "steps", "third", "fourth", "fifth", "mistake"
_PROBE = structs.Layout(
    320,
    {
        "result": _scalar("P", 0),
        "left": _scalar("P", 8),
        **{name: _scalar("I", 16 + 4 * index) for index, name in enumerate(_WORDS)},
        "maps": _struct("", left=_tensor_map(64), right=_tensor_map(192)),
    },
)


def _map(factor: TensorSpec, form: str, lines: int, depth: int, wraps: bool) -> dict[str, Any]:
    rows, columns = (depth, lines) if form == "down" else (lines, depth)
    axes = [{"stride": factor.strides[i], "size": factor.shape[i]} for i in (3, 2, 1, 0)]
    if wraps:
        axes[1] = {"stride": 2**33, "size": 2**31}
    return {
        "address": factor,
        "columns": factor.shape[4],
        **dict(zip(("rows", "third", "fourth", "fifth"), axes, strict=True)),
        "box_rows": rows,
        "box_columns": min(columns, 64),
    }


@planning.planned
def _multiply(
    plan: Plan,
    left: TensorSpec,
    right: TensorSpec,
    name: str,
    steps: int,
    index: Triple,
    wraps: bool,
    mistake: int,
    has_maps: bool,
) -> TensorSpec:
    assert plan.gpu is not None
    image = (Path(__file__).parent / "sm_90" / "warpgroup_probe.cubin").read_bytes()
    handle = plan.gpu.driver.load(plan.gpu.index, image).kernel(name, _SHARED_BYTES)
    form = Form.of(name)
    maps: dict[str, Any] = {
        "left": _map(left, form.left, HEIGHT, form.depth, wraps),
        "right": _map(right, form.right, form.width, form.depth, wraps),
    }
    if form.left not in ("along", "down"):
        maps["left"] = None
    result = plan.new((HEIGHT, form.width), torch.float32)
    plan.launch(
        Kernel(name, handle, _PROBE, _THREADS, {}),
        1,
        result=result,
        left=left,
        steps=steps,
        **dict(zip(("fifth", "fourth", "third"), index, strict=True)),
        mistake=mistake,
        maps=maps if has_maps else None,
    )
    return result


def multiply(
    name: str,
    left: torch.Tensor,
    right: torch.Tensor,
    steps: int,
    *,
    index: Triple = (0, 0, 0),
    wraps: bool = False,
    mistake: int = 0,
    has_maps: bool = True,
) -> torch.Tensor:
    """Returns three times the product of the matrices at `index` of two tensors with five axes.

    If it `wraps`, each step along the last axis of the index is one of 2^34 bytes.
    """
    return _multiply(left, right, name, steps, index, wraps, mistake, has_maps)


def is_supported(tensor: torch.Tensor) -> bool:
    place = _placement.placement(tensor)
    return place is not None and place.device.architecture == "sm_90"
