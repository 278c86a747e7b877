"""Runs the reference for `probe replay`."""
