"""`compare`: a job and its variants on one sample."""
