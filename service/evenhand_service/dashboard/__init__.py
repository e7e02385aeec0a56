"""The dashboard, and the self-contained reports that share its templates."""
