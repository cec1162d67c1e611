"""Build a manifest from a table or a directory tree."""
