"""Parameters of which other ranks hold the rest. Kernels update the local part of a DTensor."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opkiln._multi_tensor.update import GRAD, PARAM, Update
from opkiln.optim._options import Group


def _dtensor_type() -> Any:
    """Returns DTensor if it has been imported. Importing it here would take a second."""
    for module in ("torch.distributed.tensor", "torch.distributed._tensor"):
        if found := getattr(sys.modules.get(module), "DTensor", None):
            return found
    return None


def is_dtensor(tensor: object) -> bool:
    kind = _dtensor_type()
    return kind is not None and isinstance(tensor, kind)


def has_dtensors(tensors: Sequence[torch.Tensor]) -> bool:
    kind = _dtensor_type()
    return kind is not None and any(issubclass(each, kind) for each in set(map(type, tensors)))


def local(tensor: Any) -> torch.Tensor:
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    is_pending = type(tensor).__name__ == "AsyncCollectiveTensor"
    result: torch.Tensor = tensor.wait() if is_pending else tensor
    return result


def is_spread_like(tensor: Any, param: Any) -> bool:
    if not (is_dtensor(tensor) and is_dtensor(param)):
        return is_dtensor(tensor) == is_dtensor(param)
    return bool((tensor.device_mesh, tensor.placements) == (param.device_mesh, param.placements))


def has_whole_groups(param: Any, group_size: int) -> bool:
    """Whether the ranks hold equal runs of the parameter's groups, so that none is cut."""
    if not is_dtensor(param):
        return True
    shards = 1
    for dimension, placement in enumerate(param.placements):
        if not placement.is_replicate():
            if type(placement).__name__ != "Shard" or placement.dim != 0:
                return False
            shards *= param.device_mesh.size(dimension)
    is_even = param.size(0) % shards == 0 and param.numel() // shards % group_size == 0
    return shards == 1 or bool(is_even)


def spread_like(rows: torch.Tensor, param: Any) -> torch.Tensor:
    """Takes this rank's rows of a tensor that is sharded evenly, as `param` is."""
    if not is_dtensor(param):
        return rows
    # `from_local` would move the rows off the host, where FSDP's CPU offload keeps them.
    spread = type(param).from_local(rows.to("meta"), param.device_mesh, param.placements)
    result: torch.Tensor = torch.empty_like(spread, device=rows.device)
    local(result).copy_(rows)
    return result


class _Sharding(NamedTuple):
    mesh: Any
    dimensions: tuple[int, ...]  # The mesh dimensions along which ranks hold different elements.

    def add_up(self, sums: torch.Tensor) -> None:
        # With FSDP's CPU offload the sums are on the host, where NCCL cannot reach.
        reachable = sums.to(self.mesh.device_type)
        for dimension in self.dimensions:
            torch.distributed.all_reduce(reachable, group=self.mesh.get_group(dimension))
        if reachable is not sums:
            sums.copy_(reachable)


def _sharding(name: str, param: Any) -> _Sharding | None:
    if not is_dtensor(param):
        return None
    if any(placement.is_partial() for placement in param.placements):
        raise TypeError(f"{name} is a partial sum; redistribute it to be sharded or replicated.")
    dimensions = tuple(i for i, each in enumerate(param.placements) if not each.is_replicate())
    if not dimensions or param.device_mesh.get_coordinate() is None:
        return None
    return _Sharding(param.device_mesh, dimensions)


def _first_index(param: Any) -> int:
    """Where a shard of rows starts, so that its random bits are those of the whole parameter."""
    if not is_dtensor(param) or (coordinate := param.device_mesh.get_coordinate()) is None:
        return 0
    first, rows = 0, param.shape[0] if param.ndim else 1
    for dimension, placement in enumerate(param.placements):
        if placement.is_shard(0):
            chunk = -(-rows // param.device_mesh.size(dimension))
            start = min(rows, chunk * coordinate[dimension])
            first, rows = first + start, min(chunk, rows - start)
    return int(first * math.prod(param.shape[1:])) % 2**32


def _localize(update: Update, row: int) -> None:
    param: Any = update.columns[PARAM][row]
    for column, tensors in enumerate(update.columns):
        tensor: Any = tensors[row]
        if column == GRAD and is_dtensor(tensor) and not is_spread_like(tensor, param):
            # Tensor parallelism leaves some gradients as partial sums.
            tensor = tensor.detach().redistribute(param.device_mesh, param.placements)
        elif not is_spread_like(tensor, param):
            raise TypeError(
                f"{update.name(column, row)} must be spread over the ranks as its parameter is; "
                "is it from before the model was sharded?"
            )
        tensors[row] = local(tensor)


def local_updates(update: Update) -> list[Update]:
    """Splits the rows by how they are sharded, in an order that all ranks agree on."""
    rows: dict[_Sharding | None, list[int]] = {}
    for row, param in enumerate(update.columns[PARAM]):
        rows.setdefault(_sharding(update.name_parameter(row), param), []).append(row)
    parts = []
    for sharding, chosen in rows.items():
        part = update.of_rows(chosen)
        pairs = zip(part.origins or (), part.columns[PARAM], strict=True)
        origins = [(position, _first_index(param)) for (position, _), param in pairs]
        for row in range(len(chosen)):
            _localize(part, row)
        parts.append(part._replace(sharding=sharding, origins=origins))
    return parts


def refuse_flattened(optimizer: str, groups: Sequence[Group]) -> None:
    """Raises for FSDP1's flat parameters, whose shards do not say which ranks hold the rest."""
    marks = {"_fsdp_flattened", "_is_flat_param"}
    if any(not marks.isdisjoint(vars(param)) for group in groups for param in group["params"]):
        raise ValueError(
            f"{optimizer} with these options needs the norms of whole parameters, which "
            "FullyShardedDataParallel hides. Use fully_shard, or clip with the model's own "
            "clip_grad_norm_."
        )
