"""The one reader of users' tables: CSV, TSV, JSON lines (each gzipped too) and Parquet.

Import `tables.reader` to read. This module stays light, so that the CLI can name the error.
"""


class TableError(ValueError):
    """A table that cannot be read as asked. The message names the place and the way forward."""
