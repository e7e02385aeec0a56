"""The `evenhand` command. Each subcommand has a module, and imports heavy libraries only when it runs."""
