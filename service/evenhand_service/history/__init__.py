"""Reading the archive for people: events, units and logged choices, counted as reports count them."""
