"""The list of ops, which the hook, the three commands and the manual all read.

Modules are named, not imported, so that reading it needs no torch.
"""

from typing import NamedTuple


class Op(NamedTuple):
    deepspeed_name: str  # The NAME of DeepSpeed's builder.
    builder: str  # That builder's class.
    front_end: str  # DeepSpeed's module that loads the op.
    family: str  # Of its kernels, and so its row in the self-test.
    purpose: str  # For the manual's table.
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
        return f"opkiln.deepspeed._ops.{self.deepspeed_name}"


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
        "quantizer",
        "QuantizerBuilder",
        "deepspeed.ops.quantizer.quantizer",
        "quantize",
        purpose="ZeRO++'s quantized weights and gradients, LoCo, MoQ and ZeRO-Inference",
        gpu_families=("quantize",),
        benchmarks=("integers",),
        topic="quantizers",
    ),
    Op(
        "fp_quantizer",
        "FPQuantizerBuilder",
        "deepspeed.ops.fp_quantizer.quantize",
        "quantize",
        purpose="`FP_Quantize`, and the quantized weights of `deepspeed.linear`",
        gpu_families=("quantize",),
        benchmarks=("floats",),
        topic="quantizers",
    ),
    Op(
        "inference_core_ops",
        "InferenceCoreBuilder",
        "deepspeed.inference.v2.kernels.core_ops",
        "norm",
        purpose="The norms, activations and linear layers of `inference.v2`",
        gpu_families=("norm", "activation"),
        benchmarks=("norms", "softmax", "activations", "backward", "small-calls"),
        topic="layers",
    ),
    Op(
        "spatial_inference",
        "SpatialInferenceBuilder",
        "deepspeed.ops.transformer.inference.bias_add",
        "activation",
        purpose="The bias additions in diffusion models",
        gpu_families=("activation",),
        benchmarks=("spatial",),
        topic="layers",
    ),
    Op(
        "random_ltd",
        "RandomLTDBuilder",
        "deepspeed.ops.random_ltd.dropping_utils",
        "tokens",
        purpose="Random token dropping",
        gpu_families=("tokens",),
        benchmarks=("tokens",),
        topic="copies",
    ),
    Op(
        "evoformer_attn",
        "EvoformerAttnBuilder",
        "deepspeed.ops.deepspeed4science.evoformer_attn",
        "attention",
        purpose="`DS4Sci_EvoformerAttention`",
        gpu_families=("attention",),
        benchmarks=("evoformer",),
        topic="attention",
    ),
    Op(
        "sparse_attn",
        "SparseAttnBuilder",
        "deepspeed.ops.sparse_attention.sparse_self_attention",
        "attention",
        purpose="`SparseSelfAttention`, up to 0.19.6",
        gpu_families=("attention",),
        benchmarks=("block-sparse",),
        topic="attention",
    ),
    Op(
        "transformer_inference",
        "InferenceBuilder",
        "deepspeed.ops.transformer.inference.op_binding.base",
        "decode",
        purpose="`init_inference` with kernel injection, and the hybrid engine",
        gpu_families=("decode", "norm", "activation", "softmax"),
        benchmarks=("generate",),
        topic="transformers",
        keeps_state=True,
    ),
    Op(
        "transformer",
        "TransformerBuilder",
        "deepspeed.ops.transformer.transformer",
        "norm",
        purpose="`DeepSpeedTransformerLayer`",
        gpu_families=("norm", "activation", "column_sums"),
        benchmarks=("bert-layer",),
        topic="transformers",
        keeps_state=True,
    ),
    Op(
        "stochastic_transformer",
        "StochasticTransformerBuilder",
        "deepspeed.ops.transformer.transformer",
        "norm",
        purpose="`DeepSpeedTransformerLayer` with `stochastic_mode`",
        gpu_families=("norm", "activation", "column_sums"),
        topic="transformers",
        keeps_state=True,
    ),
    Op(
        "utils",
        "UtilsBuilder",
        "deepspeed.io.fast_file_writer",
        "tokens",
        purpose="The fast checkpoint writer",
        topic="copies",
    ),
    Op(
        "async_io",
        "AsyncIOBuilder",
        "deepspeed.ops.aio",
        "transfers",
        purpose="Offload to NVMe, and the fast checkpoint writer",
        benchmarks=("disk", "disk-memory"),
        topic="files",
        keeps_state=True,
    ),
    Op(
        "pin_memory",
        "PinMemoryBuilder",
        "deepspeed.ops.pin_memory",
        "transfers",
        purpose="The locked buffers of `async_io`",
        topic="files",
        keeps_state=True,
    ),
    Op(
        "deepspeed_shm_comm",
        "ShareMemCommBuilder",
        "deepspeed.comm.torch",
        "transfers",
        purpose="The all-reduce that every run on the CPU loads",
        benchmarks=("all-reduce",),
        topic="ranks",
        keeps_state=True,
    ),
)

OWN_OPS = (OwnOp("fp6", benchmarks=("fp6",), topic="fp6"),)

# DeepSpeed's other ops, each with the reason that it is left to DeepSpeed.
NOT_SERVED = {
    "ragged_device_ops": "it needs the attention of dskernels, which is for NVIDIA alone",
    "ragged_ops": "it is of use only beside ragged_device_ops",
    "cutlass_ops": "it needs the products of dskernels, which is for NVIDIA alone",
    "gds": "it needs NVIDIA's cuFile",
    "dc": "it links to torch's C++ internals and to NCCL, so no one build would fit",
    "deepspeed_ccl_comm": "it needs oneCCL",
    **dict.fromkeys(
        ["reflow_cpu_adam", "reflow_cpu_lion"], "it is new in 0.20, and has not been written yet"
    ),
    "fused_glu": "it is a prototype for NVIDIA, new in 0.20",
    "custom_collective": "it needs CUDA's IPC between two GPUs",
}
