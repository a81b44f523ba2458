"""Discovery, health and capabilities of workers."""
