"""Where a job's Python code runs: in threads, in worker processes or on a Ray cluster."""
