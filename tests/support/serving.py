"""A client for one endpoint of a test server."""

import contextlib
import json

import httpx
import ray
from ray import serve


class Endpoint:
    def __init__(self, server, name, key=None):
        self.url = f"{server.url}/v2/models/{name}"
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(headers=headers, timeout=300, trust_env=False)

    def post(self, body):
        return self.http.post(f"{self.url}/infer", content=json.dumps(body))

    def infer(self, **body):
        response = self.post(body)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, **body):
        """Closing the generator closes the connection."""
        with self.http.stream(
            "POST", f"{self.url}/infer", json=body | {"streaming": True}
        ) as reply:
            assert reply.status_code == 200, reply.read()
            yield from (json.loads(line) for line in reply.iter_lines() if line)

    def stats(self):
        return self.http.get(f"{self.url}/stats").raise_for_status().json()

    def tokens(self, stage):
        return sum(r["tokens"] for r in self.stats()["replicas"] if r["stage"] == stage)

    def is_empty(self):
        stats = self.stats()
        held = sum(replica.get("kv_tokens", 0) for replica in stats["replicas"])
        return not (stats["active_sequences"] or stats["waiting_sequences"] or held)


def streamed_ids(chunks):
    return [token for chunk in chunks for token in chunk["generations"][0]["token_ids"]]


@contextlib.contextmanager
def connected(server):
    """Makes this process a driver of a server's Ray, or of the Ray at an address."""
    ray.init(address=server if isinstance(server, str) else server.ray_address, log_to_driver=False)
    try:
        yield serve
    finally:
        serve.context._set_global_client(None)  # It would outlive this cluster.
        ray.shutdown()
