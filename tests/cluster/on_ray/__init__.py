"""Tests that need a running Ray cluster. This is a package so that they can share one."""
