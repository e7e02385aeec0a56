"""Webhooks: what is announced, who subscribes to it, and how it is delivered."""
