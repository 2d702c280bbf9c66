"""Training toolkit: reads data sets, then trains, evaluates and exports models."""
