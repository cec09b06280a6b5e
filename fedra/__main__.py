"""Makes `python -m fedra` the `fedra` command."""

from fedra.cli import main

main(prog_name="fedra")
