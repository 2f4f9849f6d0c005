"""A user's application as data: its graph, its source files and its pickles."""
