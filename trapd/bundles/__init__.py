"""Model bundles: their manifest, files and registry. Nothing here imports an inference library."""
