"""An HTTP server with OpenAI's API, on one generation engine.

A request passes `guards.py`, is read by `parameters.py` and run by `engine_thread.py`, and its
tokens are written by `replies.py`. `routes.py` joins those, and `listener.py` starts and stops it.
"""
