"""Statistics for offline evaluation: ranking metrics, paired comparisons and off-policy estimates."""
