"""The audit report: a text summary, and an HTML page with thumbnails."""
