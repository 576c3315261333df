"""The Python side of running: the cache, the installed backends, and the binding of driver.h."""
