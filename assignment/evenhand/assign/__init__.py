"""Deciding which arm a unit gets, and explaining why."""
