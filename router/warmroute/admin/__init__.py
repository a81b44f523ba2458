"""The admin port: state as JSON, metrics and the dashboard."""
