"""The settings schema, and how files and overrides combine into a validated `Config`."""
