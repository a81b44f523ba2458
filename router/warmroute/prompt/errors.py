"""Why tokens could not be made locally."""


class TokenizerError(Exception):
    """A model's tokenizer files are missing or unreadable."""


class Unsupported(Exception):
    """Only a worker can say exactly which tokens this request becomes."""
