"""The worker process, one for each model instance. Internal, except for `backends`."""
