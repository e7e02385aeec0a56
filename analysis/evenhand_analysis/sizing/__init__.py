"""How many units and days an experiment needs."""
