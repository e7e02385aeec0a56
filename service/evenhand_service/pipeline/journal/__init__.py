"""The local buffer that holds every acknowledged record until Kafka or the archive has it."""
