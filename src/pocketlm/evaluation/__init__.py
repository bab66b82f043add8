"""Likelihood of text under a model."""
