"""Starts servers and talks to them, with the standard library alone."""
