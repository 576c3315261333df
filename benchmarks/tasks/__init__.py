"""What runs inside a side's process. Each module imports only its own side's libraries."""
