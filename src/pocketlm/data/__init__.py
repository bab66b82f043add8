"""Documents, splits, tokenizers and batches. Nothing here imports PyTorch."""
