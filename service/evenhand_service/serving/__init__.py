"""`evenhand serve` as processes: a supervisor, its workers and, in embedded mode, the consumer."""
