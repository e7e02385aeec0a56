"""What a recommender server imports: config, bucketing and the assignment engine."""
