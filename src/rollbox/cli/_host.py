"""`rollbox host`: show, check and prepare this machine."""

import argparse

from rollbox.cli import _host_check, _host_devices, _host_drain, _host_info, _host_plan, _host_setup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module, summary in (
        ("info", _host_info, "show what this machine gives, and what it lacks"),
        ("check", _host_check, "find what stands in the way on this machine, each with its fix"),
        ("devices", _host_devices, "list the accelerators, end a quarantine, or accept that a GPU has gone"),
        ("setup", _host_setup, "apply the fixes, and install Firecracker and a guest kernel"),
        ("plan", _host_plan, "show where a placement policy would put sandboxes"),
        ("drain", _host_drain, "refuse new sandboxes, and wait for those that a served host has"),
    ):
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
