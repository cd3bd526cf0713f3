"""The default tests, and in integration/ those that need more installed."""
