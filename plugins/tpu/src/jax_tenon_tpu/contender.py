"""The name that marks a program that the tuner times. The rewriter leaves such a program unchanged."""

CONTENDER = "tenon_tpu_contender"
