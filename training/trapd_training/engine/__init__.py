"""The training loop, with its data loading, checkpoints and data parallelism."""
