"""The admin port's web application: the REST API, the status, metrics and the dashboard."""
