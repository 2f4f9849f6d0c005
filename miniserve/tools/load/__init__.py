"""The load generator behind `miniserve load`."""
