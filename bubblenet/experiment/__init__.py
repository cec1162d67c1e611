"""The engine that runs a search for any task."""
