"""The program that the compiler hands to the C++ core, and its format."""
