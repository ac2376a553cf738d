"""Batch jobs: a queue on S3 or in a directory, and the workers that run it. docs/jobs.md has the protocol."""
