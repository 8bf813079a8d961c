"""What a run reports of itself."""

STATUSES = ("pending", "succeeded", "retried", "failed", "skipped")
