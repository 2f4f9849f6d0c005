"""The router that the proxy and every handle share."""
