"""The Python side of running: the cache, the installed backends, forwarding, and the binding of driver.h."""
