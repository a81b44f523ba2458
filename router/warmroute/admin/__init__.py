"""The admin port: state as JSON, and metrics."""
