"""The values of FastGen's `ActivationType`, with opkiln's names for their functions."""

PLAIN = {0: "gelu_tanh", 1: "relu", 2: "silu", 6: "identity"}
GATED = {3: "gelu_tanh", 4: "relu", 5: "silu"}


def function(argument: str, code: int, allowed: dict[int, str]) -> str:
    if code not in allowed:
        raise ValueError(f"{argument} must be one of {list(allowed)}, not {code}.")
    return allowed[code]
