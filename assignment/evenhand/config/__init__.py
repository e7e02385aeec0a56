"""The config as a file states it: its model, its validation, and loading it from YAML or JSON."""
