"""Connects the core to PyTorch: checks, strides, workspace, operators and autograd."""
