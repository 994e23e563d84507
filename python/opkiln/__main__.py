"""Makes `python -m opkiln` run the `opkiln` command."""

from opkiln.cli._main import main

main()
