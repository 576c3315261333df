"""The `tenon` command and what it runs."""
