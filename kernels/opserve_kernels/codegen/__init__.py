"""From Python to machine code, and the threads that run it."""
