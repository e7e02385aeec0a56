"""The HTTP API of one worker process. `serving.app` assembles it."""
