"""Model folders and packed files. Nothing here imports PyTorch or unpickles anything."""
