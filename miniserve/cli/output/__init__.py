"""Writes what the commands print."""
