"""Memory planning: scheduling, rematerialisation, in-place aliasing and buffer assignment."""
