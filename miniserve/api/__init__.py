"""What a user's program calls. `miniserve/__init__.py` exports the public names."""
