"""What `octavo doctor` finds out about a machine, and what it recommends."""
