"""What all HTTP APIs share: authentication, bodies, streams and errors."""
