"""Numba kernels shared by training and the runtime. Nothing here imports PyTorch or checks bounds."""
