"""A package, so that its modules share one server, which stops after the last of them."""
