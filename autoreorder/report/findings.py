"""Goes once the studies import `autoreorder.figures`."""

from autoreorder.figures import Figures

__all__ = ["Figures"]
