"""Compares a server with real Redis on seeded random commands."""
