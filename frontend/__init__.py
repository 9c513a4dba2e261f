"""The HTTP frontends: Gunicorn, Falcon and the tensor codecs. Internal."""
