"""The job file: parse, validate, fingerprint."""
