"""Finding, starting and calling an instance of miniserve."""
