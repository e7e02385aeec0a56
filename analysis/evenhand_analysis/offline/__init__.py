"""Statistics for judging a ranker before it meets users: off-policy estimates and paired comparisons."""
