"""The ingress's object for each configured endpoint, and its admission control."""
