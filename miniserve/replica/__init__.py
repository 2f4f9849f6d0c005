"""The processes that run user code: a replica, and the builder that describes an application."""
