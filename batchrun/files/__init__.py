"""Rows in; results and failures out."""
