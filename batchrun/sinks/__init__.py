"""Where results and failures are written."""
