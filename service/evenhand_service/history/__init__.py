"""Reading the archive for exports and sizing, with the same counting rules as the reports."""
