"""Reading users' tables: Parquet, data frames, and CSV, TSV or JSON lines, which may be gzipped."""
