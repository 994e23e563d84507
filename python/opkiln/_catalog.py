"""The list of ops, which the hook, the report, the self-test and the benchmark all read.

Modules are named, not imported, so that reading it needs no torch.
"""

from typing import NamedTuple


class Op(NamedTuple):
    deepspeed_name: str  # The NAME of DeepSpeed's builder.
    builder: str  # That builder's class.
    front_end: str  # DeepSpeed's module that loads the op.
    family: str  # Of its kernels, and so its row in the self-test.
    gpu_families: tuple[str, ...] = ()  # All that it needs on a GPU. None, if it is for the CPU.
    benchmarks: tuple[str, ...] = ()
    # Its module in both `selftest` and `bench`. The first has a function named for the op and one
    # for the family, and the second one for each benchmark.
    topic: str = "optimizers"
    # If so, its functions cannot be mixed with DeepSpeed's, which would not know that state.
    keeps_state: bool = False

    @property
    def adapter(self) -> str:
        """The module whose `__all__` stands in for DeepSpeed's compiled one."""
        return f"opkiln.deepspeed._{self.deepspeed_name}"


class OwnOp(NamedTuple):
    """One that DeepSpeed does not load. The fields are those of `Op`."""

    family: str
    benchmarks: tuple[str, ...]
    topic: str


OPS = (
    Op(
        "fused_adam",
        "FusedAdamBuilder",
        "deepspeed.ops.adam.fused_adam",
        "adam",
        gpu_families=("adam",),
        benchmarks=("adamw", "clip", "stochastic", "scaling"),
    ),
    Op(
        "fused_lamb",
        "FusedLambBuilder",
        "deepspeed.ops.lamb.fused_lamb",
        "lamb",
        gpu_families=("lamb", "multi_tensor"),
        benchmarks=("lamb",),
    ),
    Op(
        "fused_lion",
        "FusedLionBuilder",
        "deepspeed.ops.lion.fused_lion",
        "lion",
        gpu_families=("lion",),
        benchmarks=("lion",),
    ),
    Op(
        "cpu_adam",
        "CPUAdamBuilder",
        "deepspeed.ops.adam.cpu_adam",
        "adam",
        benchmarks=("cpu-adamw",),
        keeps_state=True,
    ),
    Op(
        "cpu_adagrad",
        "CPUAdagradBuilder",
        "deepspeed.ops.adagrad.cpu_adagrad",
        "adagrad",
        benchmarks=("adagrad", "cpu-adagrad"),
        keeps_state=True,
    ),
    Op(
        "cpu_lion",
        "CPULionBuilder",
        "deepspeed.ops.lion.cpu_lion",
        "lion",
        benchmarks=("cpu-lion",),
        keeps_state=True,
    ),
    Op(
        "quantizer",
        "QuantizerBuilder",
        "deepspeed.ops.quantizer.quantizer",
        "quantize",
        gpu_families=("quantize",),
        benchmarks=("integers",),
        topic="quantizers",
    ),
    Op(
        "fp_quantizer",
        "FPQuantizerBuilder",
        "deepspeed.ops.fp_quantizer.quantize",
        "quantize",
        gpu_families=("quantize",),
        benchmarks=("floats",),
        topic="quantizers",
    ),
    Op(
        "inference_core_ops",
        "InferenceCoreBuilder",
        "deepspeed.inference.v2.kernels.core_ops",
        "norm",
        gpu_families=("norm", "activation"),
        benchmarks=("norms", "softmax", "activations", "backward", "small-calls"),
        topic="layers",
    ),
    Op(
        "spatial_inference",
        "SpatialInferenceBuilder",
        "deepspeed.ops.transformer.inference.bias_add",
        "activation",
        gpu_families=("activation",),
        benchmarks=("spatial",),
        topic="layers",
    ),
    Op(
        "random_ltd",
        "RandomLTDBuilder",
        "deepspeed.ops.random_ltd.dropping_utils",
        "tokens",
        gpu_families=("tokens",),
        benchmarks=("tokens",),
        topic="copies",
    ),
    Op(
        "evoformer_attn",
        "EvoformerAttnBuilder",
        "deepspeed.ops.deepspeed4science.evoformer_attn",
        "attention",
        gpu_families=("attention",),
        benchmarks=("evoformer",),
        topic="attention",
    ),
    Op(
        "sparse_attn",
        "SparseAttnBuilder",
        "deepspeed.ops.sparse_attention.sparse_self_attention",
        "attention",
        gpu_families=("attention",),
        benchmarks=("block-sparse",),
        topic="attention",
    ),
    Op("utils", "UtilsBuilder", "deepspeed.io.fast_file_writer", "tokens", topic="copies"),
    Op(
        "async_io",
        "AsyncIOBuilder",
        "deepspeed.ops.aio",
        "transfers",
        benchmarks=("disk", "disk-memory"),
        topic="files",
        keeps_state=True,
    ),
    Op(
        "pin_memory",
        "PinMemoryBuilder",
        "deepspeed.ops.pin_memory",
        "transfers",
        topic="files",
        keeps_state=True,
    ),
    Op(
        "deepspeed_shm_comm",
        "ShareMemCommBuilder",
        "deepspeed.comm.torch",
        "transfers",
        benchmarks=("all-reduce",),
        topic="ranks",
        keeps_state=True,
    ),
)

OWN_OPS = (OwnOp("fp6", benchmarks=("fp6",), topic="fp6"),)

# Those of DeepSpeed's other ops for which there is more to say than that opkiln lacks them.
NOT_SERVED = {"deepspeed_ccl_comm": "it needs oneCCL, and stays with DeepSpeed"}
