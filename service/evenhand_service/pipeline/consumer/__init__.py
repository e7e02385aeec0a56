"""The consumer, which archives records and keeps results current. Its entry point is `process.run`."""
