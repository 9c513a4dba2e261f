"""A throwaway authority, with the files and flags for a server and a client of it."""

import ssl

import trustme

from tests.support.server import HOST


class Certificates:
    def __init__(self, folder):
        self.cert, self.key, self.root = (folder / f"{n}.pem" for n in ("cert", "key", "root"))
        self.client = folder / "client.pem"  # Its key and its certificate.
        self._authority = trustme.CA()
        self._authority.cert_pem.write_to_path(self.root)
        self._authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(
            self.client
        )
        self.renew()

    def renew(self):
        """Returns the server's new certificate, as DER."""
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
        """For a client."""
        context = ssl.create_default_context(cafile=self.root)
        if identified:
            context.load_cert_chain(self.client)
        return context
