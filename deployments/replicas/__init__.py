"""The classes that Ray Serve runs as deployments."""
