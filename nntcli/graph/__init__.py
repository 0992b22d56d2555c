"""The graph compiler: from a ModelSpec to a NetworkGraph, and from that to ops."""
