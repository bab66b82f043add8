"""Pure operations: portable PyTorch, and Numba for the CPU. Only `cpu` is free of PyTorch."""
