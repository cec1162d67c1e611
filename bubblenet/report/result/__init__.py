"""The report of a model: report.html, its tables and its figures."""
