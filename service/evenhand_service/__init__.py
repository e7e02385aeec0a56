"""The running service: API, journal, stores, consumer and command line."""
