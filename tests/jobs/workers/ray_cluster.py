"""A real Ray cluster of two nodes on loopback. It prints its address, and ends when its standard input does."""

import sys

VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, Ray then takes loopback as the node's address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",  # or it would write a token into the home folder
    "RAY_enable_metrics_collection": "0",
}

if __name__ == "__main__":
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with the dashboard and usage reports off, this server asks three clouds' metadata services where it runs.
    assert Node.start_api_server
    Node.start_api_server = lambda *_, **__: None
    cluster = Cluster(enable_token_auth=False)
    node = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "num_gpus": 1, "resources": {"TPU": 0}}  # GPUs in name only
    cluster.add_node(**node, include_dashboard=False, no_monitor=True)
    cluster.add_node(**node)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()
