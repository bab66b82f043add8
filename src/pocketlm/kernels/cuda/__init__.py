"""Triton kernels. Only `kernels/gpu.py` imports them, and it checks each before its first use."""
