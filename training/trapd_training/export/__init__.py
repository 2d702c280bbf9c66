"""Exports trained networks to ONNX, quantizes them, and assembles bundles."""
