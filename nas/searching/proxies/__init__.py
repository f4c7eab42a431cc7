"""Zero-cost proxies: scores of untrained networks, of which higher is better."""

from nas.searching.proxies.activations import NoRelu
from nas.searching.proxies.ranking import combined, rank_ensemble
from nas.searching.proxies.registry import BUILT_IN, check_proxies, register_proxy, registered_proxies
from nas.searching.proxies.scorer import ProxyScorer

__all__ = [
    "BUILT_IN",
    "NoRelu",
    "ProxyScorer",
    "check_proxies",
    "combined",
    "rank_ensemble",
    "register_proxy",
    "registered_proxies",
]
