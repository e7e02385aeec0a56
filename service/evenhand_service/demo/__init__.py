"""A simulated recommender whose true effects are known, run against a real server."""
