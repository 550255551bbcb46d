"""Saved reports: the HTML page, the archive and its schema."""
