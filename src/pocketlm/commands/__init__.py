"""The commands as Python functions. Each returns what its `--json` prints."""
