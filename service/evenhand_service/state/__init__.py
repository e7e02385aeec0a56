"""What processes share through the store: config versions, summaries and known losses."""
