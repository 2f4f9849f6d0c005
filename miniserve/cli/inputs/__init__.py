"""Reads what the user typed: the flags, targets and names that commands take."""
