"""The parts of opkiln that a test can name in `uses`. It gets those and nothing else.

| Part                | Python, under python/opkiln            | Kernels          |
|---------------------|----------------------------------------|------------------|
| `<family>`          | `ops/_<family>` or `_<family>`, if any | kernels/<family> |
| `attention/api`     | Evoformer and block-sparse attention   |                  |
| `<package>`         | `optim`, `nn`, `offload`, `cli`, ...   |                  |
| `deepspeed/<op>`    | `deepspeed/_ops/<op>`                  |                  |
| `selftest/<family>` | `selftest/_families/<family>.py`       |                  |
| `bench/<family>`    | `bench/_families/<family>.py`          |                  |
| `everything`        | All of it                              | All of them      |

Every test gets the top-level modules, `_core` and `ops/__init__.py`.

`-<part>` leaves out a part that would come with the others, but that the test never calls. It
leaves out only that part, and not what that needs in turn.
"""

visibility("//tests/...")

EVERYTHING = "everything"
ALWAYS = "core"

# What FastGen's engine loads.
FASTGEN = [
    "deepspeed/cutlass_ops",
    "deepspeed/deepspeed_shm_comm",
    "deepspeed/inference_core_ops",
    "deepspeed/ragged_device_ops",
    "deepspeed/ragged_ops",
]

# A model that is not trained has neither dropout nor the gradients of biases.
NO_TRAINING = [
    "-column_sums",
    "-dropout",
]

# For a test that loads what is built on attention's planners, but plans nothing with them.
NO_ATTENTION = [
    "-attention",
    "-attention/api",
]

# Every model launches attention's kernels, but by way of flash attention and not of these modules.
_ATTENTION_API = ["api", "fallback", "op", "shortcut"]

# What a part cannot run without. `<package>/<name>` also brings its package.
_NEEDS = {
    "activation": ["column_sums"],
    "adagrad": ["multi_tensor"],
    "adam": ["multi_tensor"],
    "adam8bit": ["adam"],
    "bench": ["deepspeed", "diagnosis"],
    "decode": ["flash", "rope"],
    "deepspeed/async_io": ["deepspeed/pin_memory"],
    "deepspeed/cpu_adagrad": ["adagrad"],
    "deepspeed/cpu_adam": ["adam"],
    "deepspeed/cpu_lion": ["lion"],
    "deepspeed/cutlass_ops": ["grouped_gemm"],
    "deepspeed/deepspeed_ccl_comm": ["deepspeed/deepspeed_shm_comm"],
    "deepspeed/deepspeed_shm_comm": ["all_reduce"],
    "deepspeed/evoformer_attn": ["attention/api"],
    "deepspeed/fp_quantizer": ["quantize", "tokens"],
    "deepspeed/fused_adam": ["adam"],
    "deepspeed/fused_lamb": ["lamb"],
    "deepspeed/fused_lion": ["lion"],
    "deepspeed/inference_core_ops": ["activation", "fp6", "norm"],
    "deepspeed/pin_memory": ["offload"],
    "deepspeed/quantizer": ["quantize"],
    "deepspeed/ragged_device_ops": ["activation", "flash", "moe", "ragged"],
    "deepspeed/random_ltd": ["tokens"],
    "deepspeed/reflow_cpu_adam": ["adam"],
    "deepspeed/reflow_cpu_lion": ["lion"],
    "deepspeed/sparse_attn": ["attention/api"],
    "deepspeed/spatial_inference": ["activation"],
    "deepspeed/stochastic_transformer": ["deepspeed/transformer"],
    "deepspeed/transformer": ["activation", "decode", "norm", "self_attention"],
    "deepspeed/transformer_inference": ["activation", "decode", "norm", "replacing", "softmax"],
    "flash": ["attention", "dropout", "rope"],
    "flash_attn": ["flash"],
    "fp6": ["quantize"],
    "grouped_gemm": ["activation"],
    "lamb": ["multi_tensor"],
    "lion": ["multi_tensor"],
    "norm": ["column_sums"],
    "openfold": ["softmax"],
    "optim": ["multi_tensor"],
    "sdpa": ["flash"],
    "self_attention": ["attention", "dropout"],
    "selftest": ["diagnosis"],
    "transformers": ["activation", "cross_entropy", "norm", "replacing", "sdpa"],
}

def has(parts, part):
    """Returns whether a list that `with_needs` gave holds the part."""
    return (part in parts or EVERYTHING in parts) and "-" + part not in parts

def with_needs(parts):
    """Returns the parts, and all that they need in turn.

    Args:
      parts: Their names.

    Returns:
      A sorted list of names.
    """
    found = {part: None for part in parts + [ALWAYS]}
    for _ in _NEEDS:  # Starlark has no `while`, and no chain of needs is longer than the table.
        for part in found.keys():
            package = [] if part.startswith("-") else [part.partition("/")[0]]
            found.update({each: None for each in _NEEDS.get(part, []) + package})
    return sorted(found)

def part_of(source):
    """Returns the part that a file of //python:sources belongs to.

    Args:
      source: The `File`.

    Returns:
      The part's name.
    """
    names = source.short_path.removeprefix("python/").removesuffix(".py").split("/")[1:]
    if len(names) < 2 or names == ["ops", "__init__"]:
        return ALWAYS
    if names[:2] == ["ops", "_attention"] and names[2] in _ATTENTION_API:
        return "attention/api"
    if names[0] == "ops":
        return names[1].removeprefix("_")
    if names[1] in ("_ops", "_families") and not names[2].startswith("_"):
        return "{}/{}".format(names[0], names[2])
    return names[0].removeprefix("_")
