"""Adapters for other people's frameworks. docs/frameworks.md describes them, and names what is public."""
