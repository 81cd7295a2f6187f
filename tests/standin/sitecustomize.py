"""Starts every Python process on the stand-in, given the variables of `standin_build.environment`."""

import os

if os.environ.get("STANDIN_DEVICES"):
    import standin_device  # noqa: F401
