"""Decisions as functions of plain values. Time is an argument, and nothing here does I/O."""
