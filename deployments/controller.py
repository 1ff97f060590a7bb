"""Serve configs name `deployments.controller.set_up`, which Serve's controller calls first."""

from deployments.ray_internals.controller import set_up

__all__ = ["set_up"]
