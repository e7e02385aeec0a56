"""The history tier: SQL over the archive, for summaries, exports and sizing."""
