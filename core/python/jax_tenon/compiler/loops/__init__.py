"""The loop IR: blocks of loop nests over arrays, and their schedules."""
