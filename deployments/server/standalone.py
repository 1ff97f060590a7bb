"""Runs a server in the foreground, on a Ray of its own."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time
from collections.abc import Mapping
from typing import Any

from deployments.config.keys import keys_from_environment, read_keys
from deployments.config.watch import ConfigWatch
from operators.interface.errors import FieldError, InvalidRequestError, UnavailableError

logger = logging.getLogger("tokenloom")

APP_NAME = "textgen"
# The same as in configs/textgen.yaml, which says what they are for.
SERVE_SWITCHES = {
    "RAY_SERVE_PROXY_USE_GRPC": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": "1073741824",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "deployments.proxy.set_up",
    "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH": "deployments.controller.set_up",
}


def run_standalone(
    config: Mapping[str, Any],
    *,
    host: str,
    port: int,
    metrics_port: int | None,
    log_level: str,
    watch: ConfigWatch | None = None,
) -> None:
    """Drains and returns after Ctrl-C or SIGTERM, and raises if the server cannot start."""
    _check_port(host, port)
    os.environ.update(SERVE_SWITCHES | dict(os.environ))
    # Ray reads those when it is imported.
    from deployments.ray_internals.own_ray import confine_own_ray, start_helpers

    start_helpers()
    import ray
    from ray import serve

    from deployments.server.app import StartError, build_app
    from deployments.server.draining import drain

    try:
        app = build_app(config)  # A bad config or model fails here, before Ray starts.
    except StartError as error:
        raise InvalidRequestError(str(error)) from None
    # At "info", Serve's own messages would bury tokenloom's.
    level = logging.WARNING if log_level == "INFO" else logging.getLevelNamesMapping()[log_level]
    logs = {"log_level": logging.getLevelName(level), "enable_access_log": False}
    confine_own_ray(has_dashboard=False)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            ray.init(address="local", logging_level=level, _metrics_export_port=metrics_port)
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            serve.start(http_options={"host": host, "port": port}, logging_config=logs)
            serve.run(app, name=APP_NAME, logging_config=logs)
            with contextlib.suppress(KeyboardInterrupt):
                while True:
                    time.sleep(1)
                    if watch and watch.has_changed():
                        config = _deploy_again(watch, config, logs)
            try:
                asyncio.run(drain())
            except KeyboardInterrupt:
                asyncio.run(drain(at_once=True))
    except Exception as error:  # Ray and Serve share no narrower base class.
        raise UnavailableError(f"tokenloom cannot start: {error}") from None
    finally:
        if ray.is_initialized():
            serve.shutdown()
        ray.shutdown()


def _deploy_again(
    watch: ConfigWatch, running: Mapping[str, Any], logs: dict[str, Any]
) -> Mapping[str, Any]:
    """Deploys the saved file if it is sound, and returns the config that is then in force."""
    from ray import serve

    from deployments.server.app import build_app

    try:
        app = build_app(config := watch.read())
        if _has_keys(running) and not _has_keys(config):
            raise FieldError("api_keys", "has no key left; to serve without keys, restart")
        # The old version's open requests must not delay the next change, so this does not wait.
        target = serve.RunTarget(app, APP_NAME, logging_config=logs)
        serve.run_many([target], wait_for_applications_running=False)
    except Exception as error:  # No mistake in the file may stop the server that runs.
        logger.error("%s is not deployed, and the old config serves on: %s", watch.path, error)
        return running
    logger.info("Deploying %s", watch.path)
    return config


def _has_keys(config: Mapping[str, Any]) -> bool:
    return bool(read_keys(config.get("api_keys")) or keys_from_environment())


def _check_port(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise UnavailableError(
            f"cannot listen on {host}:{port} ({error.strerror}); choose another --host or --port"
        ) from None
