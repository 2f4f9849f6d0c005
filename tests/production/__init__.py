"""What an instance must survive in a year under a service manager."""
