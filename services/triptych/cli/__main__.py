"""Runs the command as `python -m triptych.cli`, which is how `triptych serve` starts each service."""

from triptych.cli.main import main

main()
