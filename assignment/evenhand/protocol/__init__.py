"""The messages that callers send, and the records that are logged of them."""
