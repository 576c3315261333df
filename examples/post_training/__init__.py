"""What fine_tune.py, dpo.py and grpo.py share. See docs/example-post-training.md."""
