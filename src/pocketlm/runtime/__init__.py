"""Inference on the CPU in compiled kernels, without PyTorch."""
