"""Deploys, from a process that is `connected` to a server's Ray."""

from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

from deployments.transport.roster import read_members


def deploy(config):
    """As `serve deploy` does, but without Ray's dashboard."""
    _get_global_client().deploy_apps(ServeDeploySchema.model_validate(config))


def status():
    return serve.status().applications["textgen"].status.value


def versions():
    return {member.version for member in read_members() if not member.is_ingress}


def deployments_that_are(state):
    return {member.deployment for member in read_members() if member.state == state}
