"""The archive: the durable record of events, as Parquet, and of the config history."""
