"""Patches DeepSpeed's op builders, and lists in `BY_MODULE` every patch that opkiln makes.

This package loads while DeepSpeed is being imported, so its modules import torch and the adapters
in `_ops` only inside functions. docs/deepspeed.md lists the patches for users.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from opkiln import _catalog
from opkiln.deepspeed._hook import serving
from opkiln.deepspeed._patches import (
    ccl_backend,
    client_optimizers,
    condensed_steps,
    copied_optimizers,
    fastgen,
    front_ends,
    gathered_lamb,
    hybrid_engine,
    injection,
    routed_all_reduce,
)

_BUILDERS = "deepspeed.ops.op_builder"
_SWAPPERS = ["partitioned_param", "partitioned_optimizer", "pipelined_optimizer"]


def _wrap_load(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def wrapper(builder: Any, *args: Any, **kwargs: Any) -> Any:
        return serving.load(builder.name, functools.partial(load, builder, *args, **kwargs))

    vars(wrapper)["serves_opkiln"] = True  # `opkiln report` looks for this mark.
    return wrapper


def _is_compatible(builder: Any, probe: Callable[[], bool]) -> bool:
    """Whether either DeepSpeed's own build or opkiln can provide the builder's op."""
    try:
        # DeepSpeed's probe goes first, because ours starts the GPU runtime, after which the process
        # cannot safely fork.
        with serving.left_to_deepspeed(builder.name):
            if probe():
                return True
    except Exception as error:  # With no toolkit, a probe would make `import deepspeed` fail.
        builder.error_log = str(error)
    if "initialize" not in dir(sys.modules.get("deepspeed")):  # Older releases probe on import.
        return serving.expects_to_serve(builder.name)
    return serving.serves(builder.name)


def _wrap_is_compatible(probe: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(probe)
    def wrapper(builder: Any, *args: Any, **kwargs: Any) -> bool:
        if serving.is_offered_for_host(builder.name):  # DeepSpeed's probe would run a compiler.
            return True
        if not serving.is_offered(builder.name):
            return _is_compatible(builder, functools.partial(probe, builder, *args, **kwargs))
        # The probe's warnings tell users to install what only DeepSpeed's own build needs, so they
        # are held back unless the op is unavailable.
        warnings: list[str] = []
        vars(builder)["warning"] = warnings.append
        try:
            verdict = _is_compatible(builder, functools.partial(probe, builder, *args, **kwargs))
        finally:
            vars(builder).pop("warning", None)
        for warning in [] if verdict else warnings:
            builder.warning(warning)
        return verdict

    return wrapper


def _patch_class(builder: type) -> None:
    for name, wrap in (("load", _wrap_load), ("is_compatible", _wrap_is_compatible)):
        if name in vars(builder):
            setattr(builder, name, wrap(vars(builder)[name]))


def _patch_builders(module: ModuleType) -> None:
    """Patches `load` and `is_compatible` on every builder class, present or defined later."""
    base: Any = getattr(module, "OpBuilder", None)
    if not hasattr(base, "deepspeed_src_path"):
        return  # Other projects have an `op_builder` package too.
    pending, classes = [base], set()
    while pending:
        classes.add(pending[-1])
        pending += pending.pop().__subclasses__()
    for each in classes:
        _patch_class(each)

    def __init_subclass__(subclass: type, /, **kwargs: Any) -> None:
        super(base, subclass).__init_subclass__(**kwargs)
        _patch_class(subclass)

    base.__init_subclass__ = classmethod(__init_subclass__)


class _InstalledOps(dict[str, bool]):
    """DeepSpeed's table of prebuilt ops. Lookups are lazy, as `serves` starts the GPU runtime."""

    def __getitem__(self, name: str) -> bool:
        return serving.serves(name) or super().get(name, False)

    def get(self, name: str, default: Any = None) -> Any:
        return serving.serves(name) or super().get(name, default)


def _patch_installed_ops(module: Any) -> None:
    """`ds_report` shows an op as installed only if it was recorded for this accelerator."""
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()._name
    usable = module.accelerator_name == accelerator
    recorded = {name: built and usable for name, built in module.installed_ops.items()}
    module.installed_ops = _InstalledOps(recorded)
    module.accelerator_name = accelerator


def _supply_builders(module: ModuleType) -> None:
    """Restores the real builders of offered ops on DeepSpeed's CPU accelerator.

    That accelerator binds the name of each builder that it lacks to a placeholder that raises.
    """
    from deepspeed.accelerator import get_accelerator

    for op in _catalog.OPS:
        is_lacking = (
            getattr(vars(module).get(op.builder), "NAME", "") == "deepspeed_not_implemented"
        )
        if (
            is_lacking
            and get_accelerator()._name == "cpu"
            and serving.is_offered(op.deepspeed_name)
        ):
            source = importlib.import_module(
                f"{_BUILDERS}.{op.builder_module or op.deepspeed_name}"
            )
            setattr(module, op.builder, getattr(source, op.builder))


def _list_supplied_builders(module: Any) -> None:
    """Adds the restored builders to `ALL_OPS`, which `ds_report` and `compatible_ops` read."""
    package = importlib.import_module(_BUILDERS)
    for op in _catalog.OPS:
        builder = getattr(package, op.builder, None)  # DeepSpeed 0.14 has no `utils` op.
        name = op.deepspeed_name
        if builder and getattr(builder, "NAME", "") == name and name not in module.ALL_OPS:
            module.ALL_OPS[name] = builder()


def _patch_fastgen(package: ModuleType) -> None:
    for module in fastgen.modules():  # Dozens of them import a builder by name.
        _supply_builders(module)
    fastgen.patch(package)


BY_MODULE = {
    f"{_BUILDERS}.builder": _patch_builders,
    "op_builder.builder": _patch_builders,  # A source checkout imports it by this name.
    "deepspeed.git_version_info": _patch_installed_ops,
    _BUILDERS: _supply_builders,
    f"{_BUILDERS}.all_ops": _list_supplied_builders,
    # If DeepSpeed was imported before `enable`, these modules already hold the placeholders.
    **{op.front_end: _supply_builders for op in _catalog.OPS},
    **{f"deepspeed.runtime.swap_tensor.{name}_swapper": _supply_builders for name in _SWAPPERS},
    "deepspeed.comm.torch": routed_all_reduce.patch,
    "deepspeed.comm.ccl": ccl_backend.patch,
    "deepspeed.ops.deepspeed4science": front_ends.patch_evoformer,
    "deepspeed.ops.sparse_attention": front_ends.patch_sparse,
    "deepspeed.ops.transformer": front_ends.patch_training_layer,
    "deepspeed.inference.engine": injection.patch_engine,
    "deepspeed.module_inject.replace_module": injection.patch_replacement,
    "deepspeed.model_implementations.transformers.ds_transformer": injection.patch_layer,
    fastgen.PACKAGE: _patch_fastgen,
    "deepspeed.runtime.hybrid_engine": hybrid_engine.patch,
    "deepspeed.ops": copied_optimizers.patch,
    "deepspeed.ops.adam": condensed_steps.patch_adam,
    "deepspeed.ops.lion": condensed_steps.patch_lion,
    "deepspeed.ops.lamb": gathered_lamb.patch,
    "deepspeed.runtime.engine": client_optimizers.patch_engine,
    "accelerate.utils.deepspeed": client_optimizers.patch_accelerate,
}
