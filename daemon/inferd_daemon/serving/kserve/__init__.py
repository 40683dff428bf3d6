"""The Open Inference Protocol, with Triton's additions to it.

Its messages are in the package `inference`, which tritonclient and KServe register too. A process
can register it only once, so nothing but the daemon's own may import this.
"""
