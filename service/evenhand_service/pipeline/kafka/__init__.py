"""Kafka: connecting, shipping journals to the topic, and reading it back."""
