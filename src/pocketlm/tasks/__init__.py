"""Synthetic, image and forecasting tasks, as objectives for the one training loop."""
