"""Scaling and recycling a group of machines. docs/fleet.md and docs/runner-hosts.md describe it. Private."""
