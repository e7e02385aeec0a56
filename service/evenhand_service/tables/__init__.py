"""The one reader of users' tables: CSV, TSV, JSON lines (each gzipped too) and Parquet."""
