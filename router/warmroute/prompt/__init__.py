"""From a request body to token ids and chained block keys."""
