"""The event pipeline: a worker's journal, then Kafka, then the consumer with its archive and rollup."""
