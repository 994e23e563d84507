"""Sends FastGen's engine and models to `_ops/ragged_device_ops/engine`, if that op is served."""

import functools
import importlib
from collections.abc import Iterable
from typing import Any

from opkiln.deepspeed import _one_rank
from opkiln.deepspeed._hook import serving
from opkiln.deepspeed._patches.fastgen.limits import OP


@functools.cache
def _ours(name: str) -> Any:
    return importlib.import_module(f"opkiln.deepspeed._ops.{OP}.engine.{name}")


def _patch_models(models: Any, engine_config: type) -> None:
    def __new__(kind: type, *args: Any, **kwargs: Any) -> Any:
        is_for_engine = any(isinstance(each, engine_config) for each in (*args, *kwargs.values()))
        is_ours = is_for_engine and serving.serves(OP)
        return object.__new__(_ours("model").mended(kind) if is_ours else kind)

    policy = models.InferenceV2Policy
    own = policy.populate_model_parameters

    @functools.wraps(own)
    def populate_model_parameters(policy: Any) -> None:
        if serving.serves(OP) and isinstance(policy.model, _ours("model").Mended):
            _ours("checkpoint").populate(policy, own)
        else:
            own(policy)

    models.DSTransformerModelBase.__new__ = staticmethod(__new__)
    policy.populate_model_parameters = populate_model_parameters


def _patch_engine(kind: Any, transformer: type) -> None:
    own_init, own_put, own_can_schedule = kind.__init__, kind.put, kind.can_schedule

    @functools.wraps(own_init)
    def __init__(engine: Any, policy: Any, engine_config: Any) -> None:
        is_served = serving.serves(OP)
        if is_served and engine_config.tensor_parallel.tp_size == 1:
            _one_rank.start()
        own_init(engine, policy, engine_config)
        is_known = isinstance(engine._model, transformer) and engine.n_kv_cache_groups == 1
        engine._opkiln_admits = is_served and is_known

    @functools.wraps(own_put)
    def put(engine: Any, batch_uids: Any, batch_tokens: Any, do_checks: bool = True) -> Any:
        if not engine._opkiln_admits:
            return own_put(engine, batch_uids, batch_tokens, do_checks)
        # This checks even if told not to, as a full cache would overwrite another sequence's keys.
        admitted = _ours("admission").admit(engine, batch_uids, batch_tokens)
        return own_put(
            engine, *admitted, False
        ).clone()  # The next batch reuses DeepSpeed's result.

    @functools.wraps(own_can_schedule)
    def can_schedule(engine: Any, uids: Iterable[Any], lengths: Iterable[int]) -> Any:
        if not engine._opkiln_admits:
            return own_can_schedule(engine, uids, lengths)
        return _ours("admission").verdict(engine, list(uids), list(lengths)).result

    kind._opkiln_admits = False
    kind.__init__, kind.put, kind.can_schedule = __init__, put, can_schedule


def _wait_for_last_upload(kind: Any, name: str) -> None:
    """The method refills pinned buffers, from which the GPU may not yet have copied the last batch.

    That happens once the host is two batches ahead, as it is with a long prompt in pieces.
    """
    own = getattr(kind, name)

    @functools.wraps(own)
    def method(owner: Any, *args: Any, **kwargs: Any) -> None:
        from deepspeed.accelerator import get_accelerator

        if "_opkiln_uploaded" not in vars(owner):
            event = serving.serves(OP) and get_accelerator().Event
            owner._opkiln_uploaded = event and event()
        if uploaded := owner._opkiln_uploaded:
            uploaded.synchronize()
        own(owner, *args, **kwargs)
        if uploaded:
            uploaded.record()

    setattr(kind, name, method)


def patch(package: Any) -> None:
    models, attention = package.model_implementations, package.modules.implementations.attention
    _patch_models(models, package.RaggedInferenceEngineConfig)
    _patch_engine(package.InferenceEngineV2, models.DSTransformerModelBase)
    _wait_for_last_upload(package.ragged.RaggedBatchWrapper, "finalize")
    _wait_for_last_upload(attention.DSDenseBlockedAttention, "build_atoms")
