"""Sufficient statistics: sums over units that add across partitions."""
