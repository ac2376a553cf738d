"""The runtimes that the tests use."""

import shutil

import pytest

from rollbox.isolation.oci.runtimes import search_path


def need(name):
    return shutil.which(name, path=search_path()) or pytest.skip(f"needs Debian's {name} package")


def script(folder, name, body):
    """An entry for the setting `runtimes`."""
    (path := folder / name).write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return f"{name}={path}"


def wrapper(folder, name="vendor"):
    """As a vendor's runtime is: runc, after a look at the bundle. It keeps its arguments and the config."""
    body = f"""
echo "$@" >> {folder}/calls
for word; do [ "$last" = --bundle ] && cp "$word/config.json" {folder}; last=$word; done
exec {need("runc")} "$@"
"""
    return script(folder, name, body)
