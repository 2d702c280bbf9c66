"""Torch networks, and the starter bundle. The daemon reads the bundle, so this file must not import torch.

The attribute and buffer names of every `nn.Module` here are checkpoint keys and ONNX initializer names.
Renaming one breaks existing training runs and bundles.
"""
