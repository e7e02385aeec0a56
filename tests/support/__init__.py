"""Real servers for tests, all on loopback, that can be killed, frozen and restarted."""
