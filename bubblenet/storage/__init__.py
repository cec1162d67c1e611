"""Persistent state: the journal, output directories, locks and S3 buckets."""
