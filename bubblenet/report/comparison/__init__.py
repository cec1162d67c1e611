"""The report of a searcher comparison: text, figures, tables and report.html."""
