"""A report as terminal text, Markdown or Prometheus samples."""
