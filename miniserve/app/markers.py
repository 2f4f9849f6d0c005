"""Attributes that the decorators set on a user's code."""

ASGI_APP = "_miniserve_asgi_app"
"""The class attribute that holds the app, in a tuple so that a function does not bind."""
