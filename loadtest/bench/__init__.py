"""The benchmark. A module with `measure(bench) -> Iterable[Row]`, named in `__main__.MODULES`, adds rows."""
