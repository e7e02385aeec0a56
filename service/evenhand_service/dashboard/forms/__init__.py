"""The dashboard's forms: pure conversions between what people type and the config, and plans in words."""
