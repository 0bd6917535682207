"""What happens when a call has no plan: handling the miss, and caching the new plan."""
