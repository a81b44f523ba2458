"""A self-signed certificate for 127.0.0.1."""

import subprocess


def make_certificate(folder):
    cert, key = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext"
    arguments = ["subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *arguments], check=True, capture_output=True)
    return cert, key
