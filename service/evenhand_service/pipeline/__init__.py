"""An event's way from a worker's journal, through Kafka and the consumer, to the archive and the rollup."""
