"""The autoscaling simulator behind `miniserve simulate`."""
