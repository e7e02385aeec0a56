"""Reports from published summaries, and the monitor that halts harmful experiments."""
