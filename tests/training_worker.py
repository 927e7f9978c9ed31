"""A training process for `test_scale`, which can inject a kill, a SIGTERM or a full disk."""

import argparse
import gc
import os
import resource
import signal

if __name__ == "__main__":
    gc.set_threshold(50_000)  # speeds up the imports below

import jax
import optax

import jetjax
from jetjax.runs import checkpoints
from jetjax.training import batches, loop

BATCH_SIZE = 37  # prime, so that it divides evenly among no device count


def send_sigterm_in_second_epoch():
    train_epoch = loop.Trainer._train_epoch

    def train_epoch_with_sigterm(self, state, *arguments):
        if state.progress.history:
            os.kill(os.getpid(), signal.SIGTERM)
        return train_epoch(self, state, *arguments)

    loop.Trainer._train_epoch = train_epoch_with_sigterm


def kill_during_save(save_number, output_directory):
    """Checkpoint after every dispatch, and die with the `save_number`th save incomplete."""
    loop.MAX_CHECKPOINT_INTERVAL_SECONDS = loop.MIN_CHECKPOINT_INTERVAL_SECONDS = 0
    copy_tree = checkpoints._copy_tree
    save_count = 0

    def copy_tree_and_die(source, target):
        nonlocal save_count
        copy_tree(source, target)
        if target.is_relative_to(output_directory):
            save_count += 1
        if save_count == save_number:
            next(target.glob("*.json")).unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    checkpoints._copy_tree = copy_tree_and_die


def train_tagger(name, data, output_directory):
    custom = None
    # Adam would turn a gradient that is 0 up to rounding into a full step.
    options = {"epochs": 1, "optimizer": optax.sgd(0.01)}
    if name == "dense":
        custom = jetjax.Tagger(
            jax.jit(lambda jets: jets.total_p4),
            lambda rngs: jetjax.nets.DenseNet(4, [300, 50], dropout=[0.2, 0.1], rngs=rngs),
        )
        options = {"epochs": 3}
    elif name == "cnn":
        options["pixels"] = 33
    run_directory = f"{output_directory}/{name}"
    jetjax.train(custom or name, data, run_directory, batch_size=BATCH_SIZE, **options)
    print(f"on {jax.device_count()} devices")
    if jax.process_count() > 1:
        jetjax.load_tagger(run_directory, custom)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("output_directory")
    parser.add_argument("--taggers", nargs="+", default=["dense"])
    parser.add_argument("--coordinator")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    parser.add_argument("--sigterm", action="store_true")
    parser.add_argument("--kill-at-save", type=int)
    parser.add_argument("--max-file-bytes", type=int)
    arguments = parser.parse_args()
    jetjax.join_hosts(arguments.coordinator, arguments.processes, arguments.process_id)
    if arguments.sigterm:
        send_sigterm_in_second_epoch()
    if arguments.kill_at_save:
        kill_during_save(arguments.kill_at_save, arguments.output_directory)
    if arguments.max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (arguments.max_file_bytes,) * 2)
    batches._DISPATCH_FEATURES = batches._DISPATCH_JETS = 150
    for name in arguments.taggers:
        train_tagger(name, arguments.data, arguments.output_directory)


if __name__ == "__main__":
    main()
