"""The lasting record: events as Parquet, and the config history."""
