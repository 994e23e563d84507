"""Flags that several commands have."""

from absl import flags


def json(values: flags.FlagValues) -> flags.FlagHolder[bool]:
    return flags.DEFINE_bool("json", False, "Print JSON on standard output.", flag_values=values)


def timeout(values: flags.FlagValues, what: str) -> flags.FlagHolder[int]:
    return flags.DEFINE_integer(
        "timeout", 60, f"Seconds to wait for {what}.", 1, 86400, flag_values=values
    )
