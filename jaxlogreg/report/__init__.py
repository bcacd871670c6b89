"""Stored results as terminal tables, figures and a web page. Nothing here trains."""
