"""The HTTP API that one worker runs. `serving.app` puts it together."""
