"""TLS certificates from a throwaway authority, for a test's server and its clients."""

import ssl

import trustme

from tests.support.server import HOST


class Certificates:
    """Writes the files into `folder`, and gives the flags and client contexts that use them."""

    def __init__(self, folder):
        self.cert, self.key, self.root = (folder / f"{n}.pem" for n in ("cert", "key", "root"))
        self.client = folder / "client.pem"  # The client's key and certificate together.
        self._authority = trustme.CA()
        self._authority.cert_pem.write_to_path(self.root)
        self._authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(
            self.client
        )
        self.renew()

    def renew(self):
        """Replace the server's key and certificate. Return the new certificate, as DER."""
        issued = self._authority.create_child_ca().issue_cert(HOST, "localhost")
        issued.private_key_pem.write_to_path(self.key)
        self.cert.write_bytes(b"".join(pem.bytes() for pem in issued.cert_chain_pems))
        return ssl.PEM_cert_to_DER_cert(issued.cert_chain_pems[0].bytes().decode())

    def flags(self, mutual=False):
        flags = [f"--http-server-cert={self.cert}", f"--http-server-key={self.key}"]
        if mutual:
            return [*flags, "--http-use-ssl-mutual=true", f"--http-root-cert={self.root}"]
        return [*flags, "--http-use-ssl=true"]

    def context(self, identified=True):
        """Return a client's `SSLContext`, which has the client's certificate if `identified`."""
        context = ssl.create_default_context(cafile=self.root)
        if identified:
            context.load_cert_chain(self.client)
        return context
