"""The fuzzer's second mode: long reductions of terms of one sign, checked in higher precision."""
