"""Station and office configs: their models, the TOML loader and writer, and error diagnostics."""
