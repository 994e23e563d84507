"""The list of ops. Modules are named, not imported, so that reading it needs no torch."""

from typing import NamedTuple


class Op(NamedTuple):
    deepspeed_name: str  # The NAME of DeepSpeed's builder.
    builder: str  # That builder's class.
    front_end: str  # DeepSpeed's module that loads the op.
    families: tuple[str, ...] = ()  # The kernel families that a GPU needs. None for a CPU op.

    @property
    def adapter(self) -> str:
        """The module whose `__all__` stands in for DeepSpeed's compiled one."""
        return f"opkiln.deepspeed._{self.deepspeed_name}"

    @property
    def keeps_state(self) -> bool:
        """If so, its functions cannot be mixed with DeepSpeed's, which would not know its ids."""
        return not self.families


OPS = (
    Op("fused_adam", "FusedAdamBuilder", "deepspeed.ops.adam.fused_adam", ("adam",)),
    Op("fused_lamb", "FusedLambBuilder", "deepspeed.ops.lamb.fused_lamb", ("lamb", "multi_tensor")),
    Op("fused_lion", "FusedLionBuilder", "deepspeed.ops.lion.fused_lion", ("lion",)),
    Op("cpu_adam", "CPUAdamBuilder", "deepspeed.ops.adam.cpu_adam"),
    Op("cpu_adagrad", "CPUAdagradBuilder", "deepspeed.ops.adagrad.cpu_adagrad"),
    Op("cpu_lion", "CPULionBuilder", "deepspeed.ops.lion.cpu_lion"),
)

# The parts of `opkiln bench`, and the module that has a function of each one's name.
BENCHMARKS = {
    **dict.fromkeys(
        ("adamw", "clip", "stochastic", "lion", "adagrad", "lamb", "cpu-adamw"),
        "opkiln.bench._optimizers",
    ),
    "scaling": "opkiln.bench._scaling",
}
