"""Runs commands, one to an argument, on a pod whose hosts have a CPU in place of TPU cores.

The resolver and the connection to the hosts are the real ones. Prints each command's outcome."""

import functools
import json
import sys

import tensorflow as tf

from tests.conftest import tputrain
from tpu_utils import runtime
from training import replicas


def over_the_hosts_cpus(resolver):
    hosts = resolver.cluster_spec().num_tasks("worker")
    cpus = [f"/job:worker/replica:0/task:{host}/device:CPU:0" for host in range(hosts)]
    strategy = tf.distribute.MirroredStrategy(cpus[:1], tf.distribute.ReductionToOneDevice())
    strategy.extended._initialize_multi_worker(cpus)  # The constructor takes only one host's.
    strategy.extended.num_hosts = hosts
    return strategy


if __name__ == "__main__":
    tf.distribute.TPUStrategy = over_the_hosts_cpus
    tf.tpu.experimental.initialize_tpu_system = lambda resolver: None
    runtime._require_cores = lambda target, cores: None
    replicas.on_tpu = lambda model, count: replicas.mirrored(model)
    runtime.connect = functools.cache(runtime.connect)  # A process joins a cluster once.
    print(json.dumps([tputrain(*json.loads(words)) for words in sys.argv[1:]]))
