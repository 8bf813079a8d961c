"""`task.via: batch`: rows go to a provider's batch API, and run as their replies come back."""
