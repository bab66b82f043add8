"""Sequence mixers. Each maps (input, state, layout) to (output, state); docs/mixers.md gives the contract."""
