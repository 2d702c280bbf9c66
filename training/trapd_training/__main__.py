"""Entry point for `torchrun -m trapd_training`."""

from trapd_training.cli.main import main

main()
