"""One training loop, with its optimiser, budgets, automatic settings and checkpoints."""
