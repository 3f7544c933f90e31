"""Runs a two-node Ray cluster on loopback, each node with a cache of its own under the given folder.

Prints the cluster's address. A line on stdin kills the second node, and the end of stdin ends the cluster.
"""

import os
import sys

from ray.cluster_utils import Cluster

cluster = Cluster()
try:
    nodes = []
    for name in ("head", "worker"):
        os.environ["CUTJIT_CACHE_DIR"] = f"{sys.argv[1]}/{name}"
        nodes.append(
            cluster.add_node(
                node_ip_address="127.0.0.1",
                num_cpus=1,
                object_store_memory=100 << 20,
                include_dashboard=False,
                no_monitor=True,
            )
        )
    print(cluster.address, flush=True)
    if sys.stdin.readline():
        cluster.remove_node(nodes[1], allow_graceful=False)
    sys.stdin.read()
finally:
    cluster.shutdown()
