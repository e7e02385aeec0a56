"""On the path, it makes pandas look absent."""

raise ModuleNotFoundError("No module named 'pandas'", name="pandas")
