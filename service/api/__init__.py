"""The HTTP API. Nothing that it imports may import torch."""
