"""Applied configs, and the pure edits from one version to the next."""
