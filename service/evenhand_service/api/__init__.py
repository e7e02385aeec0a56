"""The HTTP service that one worker runs. `app.py` puts it together."""
