"""Who may call the server, and the encryption of its connections.

`credentials` reads the secrets and certificates that the flags name, before each frontend is
forked. From the secrets it makes the `AccessRules` of `access`, which HTTP and gRPC both check
before they read a request's body. `tls` puts the certificates to use on the connections of both.
"""
