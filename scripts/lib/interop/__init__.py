"""Runs real clients and tools against keelkv."""
