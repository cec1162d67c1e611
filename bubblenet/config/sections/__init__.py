"""The configuration sections, with each setting's type, range, default and description."""
