"""The journal: a write-ahead log that holds each acknowledged record until Kafka or the archive has it."""
