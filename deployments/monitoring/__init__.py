"""What operators see of requests: the access log, traces, and the page of metrics."""
