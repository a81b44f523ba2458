"""A self-signed certificate, for 127.0.0.1 unless told otherwise."""

import subprocess


def make_certificate(folder, name="IP:127.0.0.1"):
    cert, key = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext"
    arguments = [f"subjectAltName={name}", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *arguments], check=True, capture_output=True)
    return cert, key
