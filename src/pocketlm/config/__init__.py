"""Typed, strict settings. Nothing here imports PyTorch."""
