"""`rollbox fleet`: show, scale and recycle a group of machines."""

import argparse

from rollbox.cli import _fleet_recycle, _fleet_scale, _fleet_status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module, summary in (
        ("status", _fleet_status, "show workers, their devices and jobs, and why capacity is missing"),
        ("scale", _fleet_scale, "set the number of workers, or grow it to fit the queue"),
        ("recycle", _fleet_recycle, "drain the oldest hosts, and give each a new root volume"),
    ):
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
