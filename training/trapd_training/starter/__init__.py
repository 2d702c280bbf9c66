"""The starter bundle: its training run, cross-validation, evaluation and model card."""
