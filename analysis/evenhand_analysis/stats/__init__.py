"""Estimators and sequential tests, computed from the aggregates."""
