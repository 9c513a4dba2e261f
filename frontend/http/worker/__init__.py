"""Shoal's own Gunicorn worker class: HTTP/1.1 on uvloop, with llhttp doing the parsing.

It answers a plain inference request by callback, and gives every other to the ASGI application.
"""
