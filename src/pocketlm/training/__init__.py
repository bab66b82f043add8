"""One training loop, its optimiser and budgets, and the `train` command around them."""
