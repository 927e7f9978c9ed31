"""The first call of a process on 20,000 jets, with an empty and a filled executable cache."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import jetjax
from benchmarks import peers
from benchmarks.features import FEATURES, JET_COUNT, PEER_JET_COUNT
from benchmarks.harness import load_top_jets, register_case, time_once

WITH_PEERS = "tau21", "8-body basis", "kT clustering", "Lund declusterings", "soft drop"
WITH_PEERS += "37 x 37 image", "e2", "D2", "N2", "EFPs to degree 4"


def time_in_new_process(name, cache_directory):
    command = sys.executable, "-m", "benchmarks.first_calls", name
    return float(
        subprocess.check_output(command, env=os.environ | {"JETJAX_CACHE_DIR": cache_directory})
    )


@register_case("first_call", *WITH_PEERS)
def time_first_call(name):
    """Take the minimum of two rounds. Neither side includes imports or reading the jets."""
    peer, run_peer = peers.make_python_peers(load_top_jets(PEER_JET_COUNT).jets)[name]

    def time_round():
        with tempfile.TemporaryDirectory() as cache_directory:
            first, later = (
                time_in_new_process(name, cache_directory),
                time_in_new_process(name, cache_directory),
            )
        return first, later, time_once(run_peer) * JET_COUNT / PEER_JET_COUNT

    first, later, peer_seconds = map(min, time_round(), time_round(), strict=True)
    seconds = {"first": first, "later": later, "theirs": peer_seconds}
    yield {"table": "first", "work": name, "peer": peer} | seconds


if __name__ == "__main__":
    print(
        time_once(
            partial(jetjax.compute, FEATURES[sys.argv[1]], load_top_jets(JET_COUNT).in_memory([]))
        )
    )
