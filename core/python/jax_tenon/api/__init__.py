"""What a backend implements, and the errors and descriptions that it shares with the core."""
