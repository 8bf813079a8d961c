"""When a call may go: endpoints, pacing, the breaker and the budget."""
