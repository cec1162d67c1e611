"""Download and extract public data sets."""
