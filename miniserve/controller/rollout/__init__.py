"""Applications, deployments and replicas, and how each gets to the state that is wanted."""
