"""Ten ways to break a server under load. Run them with `make faults`."""
