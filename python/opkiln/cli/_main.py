"""Chooses the subcommand."""

import importlib
import sys

from absl import app, flags

_COMMANDS = {"bench": "opkiln.cli._bench"}
_USAGE = """\
usage: opkiln COMMAND [--help] [flags]

  bench   Time the ops on this machine's GPU and CPU, beside torch and DeepSpeed."""


def main() -> None:
    name, *arguments = sys.argv[1:] or [""]
    if name in ("-h", "--help", "help"):
        print(_USAGE)
        return
    if name not in _COMMANDS:
        print(f"opkiln has no command {name!r}.\n" * bool(name) + _USAGE, file=sys.stderr)
        sys.exit(2)

    command = importlib.import_module(_COMMANDS[name])
    if {"-h", "--help"} & set(arguments):  # absl's own would describe the `opkiln` script.
        print(f"usage: opkiln {name} [flags]\n{flags.FLAGS.module_help(command)}")
        return
    app.run(command.main, argv=[f"opkiln {name}", *arguments])
