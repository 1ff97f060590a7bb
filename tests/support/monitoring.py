"""Reads what a server tells its operators: log lines, metrics and spans."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import wait_until

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def logged(read_log, having):
    """The fields of the one line of a text access log that has this text."""
    [line] = wait_until(lambda: [line for line in read_log().split("\n") if having in line])
    return dict(field.split("=") for field in line[line.index("time=") :].split())


def samples(page):
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def total(found, name, **labels):
    matching = (s for s in found if s.name == f"tokenloom_{name}")
    return sum(sample.value for sample in matching if sample.labels.items() >= labels.items())


@contextlib.contextmanager
def span_collector():
    """Gives its URL, and the list to which it adds each span that it gets over OTLP."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", spans
        finally:
            server.shutdown()


def attributes(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}
