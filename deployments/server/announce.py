"""Logs the one message that says the server is ready."""

import asyncio
import logging
from collections.abc import Mapping

import ray
from ray import serve

from deployments.config.keys import KEYS_VARIABLE
from deployments.config.server import ServerConfig
from deployments.endpoints.base import Endpoint
from deployments.http.hosts import is_loopback
from deployments.ray_internals.replicas import serve_details

logger = logging.getLogger("tokenloom")


async def announce_when_ready(config: ServerConfig, endpoints: Mapping[str, Endpoint]) -> None:
    app_name = serve.get_replica_context().app_name
    while True:
        await asyncio.sleep(0.2)
        details = await asyncio.to_thread(serve_details)
        app = details["applications"][app_name]
        if app["status"] == "RUNNING" and all([await e.ready() for e in endpoints.values()]):
            break
    attach = (
        f"ray.init(address={ray.get_runtime_context().gcs_address!r}); "
        f"serve.get_app_handle({app_name!r})"
    )
    if not details["proxies"] or app["route_prefix"] is None:
        logger.info("tokenloom is ready, without HTTP: use %s", attach)
        return
    http = details["http_options"]
    scheme = "https" if http.get("ssl_certfile") else "http"
    host = f"[{http['host']}]" if ":" in http["host"] else http["host"]
    url = f"{scheme}://{host}:{http['port']}{app['route_prefix'].rstrip('/')}"
    if not config.api_keys and not is_loopback(http["host"]):
        logger.warning(
            "Listening on %s without API keys: anyone who can reach it can use the models and "
            "read every chat session. Set api_keys or %s.",
            *(host, KEYS_VARIABLE),
        )
    paths = ", ".join(f"{endpoint.base_path}/infer" for endpoint in config.endpoints)
    logger.info("tokenloom is ready at %s (POST %s)\nFor a handle: %s", url, paths, attach)
