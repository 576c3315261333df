"""`tenon explain`: watches a program compile and run, and draws what happened. Not public."""
