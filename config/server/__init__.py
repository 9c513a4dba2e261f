"""Turns flags, environment variables and a settings file into the server's `Settings`.

`settings.Settings` is the one table of settings: to add a flag, add a field there. Each field
carries an `options.Option`, with its help text and the kind of value that it takes.

`flags.read_settings` does the reading. `flag_sources` collects the text given for each setting, the
field's kind parses that text, and `flags` then checks the settings against each other.
`triton_flags` lists the flags that are accepted without effect, or refused. `flag_help` writes
`--help` and the tables of docs/operate/flags.md.

Most other modules each handle one family of flags. Those that `settings` imports define a value's
syntax; `grpc`, `tls` and `tracing` interpret a finished `Settings`. `capacity` reads the limits of
the machine, from which several defaults follow.
"""
