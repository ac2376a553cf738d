"""Measures how many rollouts a host should carry, and reports it. Private: `rollbox lab` is the way in."""
