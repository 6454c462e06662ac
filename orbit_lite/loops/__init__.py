"""The inner loop. Nothing here is public."""

__all__: list[str] = []
