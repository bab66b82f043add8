"""Adapters that other libraries call: Transformers and lm-evaluation-harness."""
