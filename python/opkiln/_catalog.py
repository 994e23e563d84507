"""The list of DeepSpeed's ops, which the hook, the three commands and the manual all read.

Modules are named, not imported, so that reading it needs no torch.
"""

import re
from typing import NamedTuple

from opkiln import _spelling


class Op(NamedTuple):
    deepspeed_name: str  # The NAME of DeepSpeed's builder.
    builder: str  # The name of the builder's class.
    front_end: str  # DeepSpeed's module that loads the op.
    family: str  # The op's row in the self-test, a module of `selftest/_families`.
    purpose: str  # The op's entry in the manual's table.
    gpu_families: tuple[str, ...] = ()  # The kernels that it needs on a GPU. A CPU op has none.
    benchmarks: tuple[str, ...] = ()  # Names for `opkiln bench --ops`, which run in this order.
    # An op that keeps state cannot mix its functions with DeepSpeed's, which do not see that state.
    keeps_state: bool = False
    builder_module: str = ""  # The builder's file in `op_builder`, unless that has the op's name.

    @property
    def adapter(self) -> str:
        """Names the module whose `__all__` stands in for DeepSpeed's compiled one."""
        return f"opkiln.deepspeed._ops.{self.deepspeed_name}"


OPS = (
    Op(
        "fused_adam",
        "FusedAdamBuilder",
        "deepspeed.ops.adam.fused_adam",
        "adam",
        purpose="`FusedAdam`, and an `Adam` or `AdamW` block in the config without offload",
        gpu_families=("adam",),
        benchmarks=("adamw", "clip", "stochastic", "scaling"),
    ),
    Op(
        "fused_lamb",
        "FusedLambBuilder",
        "deepspeed.ops.lamb.fused_lamb",
        "lamb",
        purpose="`FusedLamb`, and a `Lamb` block",
        gpu_families=("lamb", "multi_tensor"),
        benchmarks=("lamb",),
    ),
    Op(
        "fused_lion",
        "FusedLionBuilder",
        "deepspeed.ops.lion.fused_lion",
        "lion",
        purpose="`FusedLion`, and a `Lion` block without offload",
        gpu_families=("lion",),
        benchmarks=("lion",),
    ),
    Op(
        "cpu_adam",
        "CPUAdamBuilder",
        "deepspeed.ops.adam.cpu_adam",
        "adam",
        purpose="`DeepSpeedCPUAdam`: optimizer offload, ZenFlow and SuperOffload",
        benchmarks=("cpu-adamw",),
        keeps_state=True,
    ),
    Op(
        "cpu_adagrad",
        "CPUAdagradBuilder",
        "deepspeed.ops.adagrad.cpu_adagrad",
        "adagrad",
        purpose="`DeepSpeedCPUAdagrad`, and an `Adagrad` block with offload",
        benchmarks=("adagrad", "cpu-adagrad"),
        keeps_state=True,
    ),
    Op(
        "cpu_lion",
        "CPULionBuilder",
        "deepspeed.ops.lion.cpu_lion",
        "lion",
        purpose="`DeepSpeedCPULion`, and a `Lion` block with offload",
        benchmarks=("cpu-lion",),
        keeps_state=True,
    ),
    Op(
        "reflow_cpu_adam",
        "ReflowCPUAdamBuilder",
        "deepspeed.runtime.reflow.reflow_cpu_adam",
        "adam",
        purpose="An `Adam` or `AdamW` block under ZeRO-3's `reflow`, from 0.20",
        benchmarks=("reflow", "cpu-reflow"),
        keeps_state=True,
    ),
    Op(
        "reflow_cpu_lion",
        "ReflowCPULionBuilder",
        "deepspeed.runtime.reflow.reflow_cpu_lion",
        "lion",
        purpose="A `Lion` block under ZeRO-3's `reflow`, from 0.20",
        keeps_state=True,
    ),
    Op(
        "quantizer",
        "QuantizerBuilder",
        "deepspeed.ops.quantizer.quantizer",
        "quantize",
        purpose="ZeRO++'s quantized weights and gradients, LoCo, MoQ and ZeRO-Inference",
        gpu_families=("quantize",),
        benchmarks=("integers",),
    ),
    Op(
        "fp_quantizer",
        "FPQuantizerBuilder",
        "deepspeed.ops.fp_quantizer.quantize",
        "quantize",
        purpose="`FP_Quantize`, and the quantized weights of `deepspeed.linear`",
        gpu_families=("quantize",),
        benchmarks=("floats",),
    ),
    Op(
        "inference_core_ops",
        "InferenceCoreBuilder",
        "deepspeed.inference.v2.kernels.core_ops",
        "norm",
        purpose="The norms, activations and linear layers of `inference.v2`",
        gpu_families=("norm", "activation", "fp6", "quantize"),
        benchmarks=("norms", "softmax", "activations", "backward", "small-calls"),
    ),
    Op(
        "spatial_inference",
        "SpatialInferenceBuilder",
        "deepspeed.ops.transformer.inference.bias_add",
        "activation",
        purpose="The bias additions in diffusion models",
        gpu_families=("activation",),
        benchmarks=("spatial",),
    ),
    Op(
        "random_ltd",
        "RandomLTDBuilder",
        "deepspeed.ops.random_ltd.dropping_utils",
        "tokens",
        purpose="Random token dropping",
        gpu_families=("tokens",),
        benchmarks=("tokens",),
    ),
    Op(
        "evoformer_attn",
        "EvoformerAttnBuilder",
        "deepspeed.ops.deepspeed4science.evoformer_attn",
        "attention",
        purpose="`DS4Sci_EvoformerAttention`",
        gpu_families=("attention",),
        benchmarks=("evoformer",),
    ),
    Op(
        "sparse_attn",
        "SparseAttnBuilder",
        "deepspeed.ops.sparse_attention.sparse_self_attention",
        "attention",
        purpose="`SparseSelfAttention`, up to 0.19.6",
        gpu_families=("attention",),
        benchmarks=("block-sparse",),
    ),
    Op(
        "transformer_inference",
        "InferenceBuilder",
        "deepspeed.ops.transformer.inference.op_binding.base",
        "decode",
        purpose="`init_inference` with kernel injection, and the hybrid engine",
        gpu_families=("decode", "norm", "activation", "softmax", "attention"),
        benchmarks=("generate",),
        keeps_state=True,
    ),
    Op(
        "transformer",
        "TransformerBuilder",
        "deepspeed.ops.transformer.transformer",
        "norm",
        purpose="`DeepSpeedTransformerLayer`",
        gpu_families=("norm", "activation", "attention", "column_sums", "dropout"),
        benchmarks=("bert-layer",),
        keeps_state=True,
    ),
    Op(
        "stochastic_transformer",
        "StochasticTransformerBuilder",
        "deepspeed.ops.transformer.transformer",
        "norm",
        purpose="`DeepSpeedTransformerLayer` with `stochastic_mode`",
        gpu_families=("norm", "activation", "attention", "column_sums", "dropout"),
        keeps_state=True,
    ),
    Op(
        "utils",
        "UtilsBuilder",
        "deepspeed.io.fast_file_writer",
        "tokens",
        purpose="The fast checkpoint writer",
    ),
    Op(
        "async_io",
        "AsyncIOBuilder",
        "deepspeed.ops.aio",
        "transfers",
        purpose="Offload to NVMe, and the fast checkpoint writer",
        benchmarks=("disk", "disk-memory"),
        keeps_state=True,
    ),
    Op(
        "pin_memory",
        "PinMemoryBuilder",
        "deepspeed.ops.pin_memory",
        "transfers",
        purpose="The locked buffers of `async_io`",
        keeps_state=True,
    ),
    Op(
        "deepspeed_shm_comm",
        "ShareMemCommBuilder",
        "deepspeed.comm.torch",
        "transfers",
        purpose="The all-reduce that every run on the CPU loads",
        benchmarks=("all-reduce",),
        keeps_state=True,
    ),
    Op(
        "deepspeed_ccl_comm",
        "CCLCommBuilder",
        "deepspeed.comm.ccl",
        "transfers",
        purpose="The `ccl` backend of the CPU accelerator",
        keeps_state=True,
    ),
    Op(
        "ragged_device_ops",
        "RaggedOpsBuilder",
        "deepspeed.inference.v2.kernels.ragged_ops",
        "ragged",
        purpose="FastGen's embeddings, paged attention and routing to experts",
        gpu_families=("ragged", "attention", "moe"),
        benchmarks=("fastgen", "routing"),
        builder_module="ragged_ops",
    ),
    Op(
        "ragged_ops",
        "RaggedUtilsBuilder",
        "deepspeed.inference.v2.ragged",
        "ragged",
        purpose="FastGen's pinned buffers, and its views of the weights",
        builder_module="ragged_utils",
    ),
    Op(
        "cutlass_ops",
        "InferenceCutlassBuilder",
        "deepspeed.inference.v2.kernels.cutlass_ops",
        "grouped_gemm",
        purpose="The experts' products in FastGen",
        gpu_families=("grouped_gemm",),
        benchmarks=("grouped-gemm",),
        builder_module="inference_cutlass_builder",
    ),
)
BY_NAME = {op.deepspeed_name: op for op in OPS}

# DeepSpeed's other ops, each with the reason that it is left to DeepSpeed.
NOT_SERVED = {
    "gds": "it needs NVIDIA's cuFile",
    "dc": "it links to torch's C++ internals and to NCCL, so no one build would fit",
    "fused_glu": "it is a prototype for NVIDIA, new in 0.20",
    "custom_collective": "it needs CUDA's IPC between two GPUs",
}

# Everything that people call an op, with the op's name: that name, its builder and its classes.
SPELLINGS = {
    **{op.builder: op.deepspeed_name for op in OPS},
    **{name: name for name in [*(op.deepspeed_name for op in OPS), *NOT_SERVED]},
    "aio": "async_io",
    "DeepCompileBuilder": "dc",
    "DeepSpeedTransformerLayer": "transformer",
    "DS4Sci_EvoformerAttention": "evoformer_attn",
    "FP_Quantize": "fp_quantizer",
    "SparseSelfAttention": "sparse_attn",
}


def _stem(spelling: str) -> str:
    """`DeepSpeedCPUAdam`, `CPUAdamBuilder`, `DS_BUILD_CPU_ADAM` and `cpu-adam` share a stem."""
    return re.sub(r"^(deepspeed|dsbuild)|builder$", "", _spelling.folded(spelling))


_BY_STEM = {_stem(spelling): name for spelling, name in SPELLINGS.items()}
# A whole spelling comes before a stem, as `RaggedOpsBuilder` builds `ragged_device_ops`.
_BY_WHOLE = {_spelling.folded(spelling): name for spelling, name in SPELLINGS.items()}


def name_of(spelling: str) -> str | None:
    """Returns the name of the op that is meant, or None. Its path in DeepSpeed may come first."""
    is_path = spelling.startswith(("deepspeed.", "op_builder."))
    last = spelling.rpartition(".")[2] if is_path else spelling
    return _BY_WHOLE.get(_spelling.folded(last)) or _BY_STEM.get(_stem(last))
