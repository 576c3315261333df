"""The tuner's options and records. They lie below the compiler, which reads them."""
