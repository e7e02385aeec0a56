"""Statistics and reports: values in, values out."""
