"""Runs neighbouring layers band by band."""

from perflab.network.choice import Choice
from perflab.network.nodes import Network, Node


def banded(network: Network, choice: Choice) -> dict[Node, Node]:
    return {node: node for node in network.nodes}
