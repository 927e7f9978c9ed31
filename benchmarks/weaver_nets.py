"""ParticleNet and ParT against weaver, and against onnxruntime on weaver's export.

jetjax starts from four-momenta. The peers' inputs are precomputed.
"""

import io
from functools import partial

import numpy as np

import jetjax
from benchmarks.epochs import VARIANTS
from benchmarks.harness import (
    build_untrained_tagger,
    get_peak_megabytes,
    load_top_jets,
    make_memory_row,
    make_row,
    register_case,
    time_best,
    time_interleaved,
    time_once,
)
from jetjax.diagnostics.check_cases import build_default_tagger, build_random_model
from jetjax.features.jetclass import select_hardest


def iterate_weaver_batches(sample, batch_size, names=("points", "particles", "mask")):
    """Yield weaver's inputs, with each batch padded only to its largest jet."""
    import torch

    jets = sample.jets
    inputs = jetjax.named_tagger("particlenet").features(jets)
    inputs |= {"p4": select_hardest(jets, 128, jets.p4)[1], "mask": inputs["mask"][..., None]}
    arrays = [np.asarray(inputs[name], np.float32).transpose(0, 2, 1) for name in names]
    for start in range(0, len(sample), batch_size):
        padded_length = max(17, sample.sizes[start : start + batch_size].max())
        yield [torch.tensor(x[start : start + batch_size, :, :padded_length]) for x in arrays]


def time_scoring(name, sample):
    """Return the times of a later call and of the first."""
    tagger = build_untrained_tagger(name)
    cold = time_once(lambda: jetjax.compute(tagger, sample))
    return time_best(lambda: jetjax.compute(tagger, sample), 1), cold


def time_weaver_scoring(net, inputs):
    import torch

    with torch.no_grad():
        return time_best(lambda: [net.eval()(*x) for x in inputs], 1)


def make_onnx_session(content):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options)


def time_particlenet_in_onnxruntime(sample):
    """Return the total time for `sample`, with one unpadded jet per call."""
    import torch

    from benchmarks.torch_nets import build_weaver_particlenet

    names = ["points", "features", "mask"]
    jets = list(iterate_weaver_batches(sample, 1))
    file = io.BytesIO()
    torch.onnx.export(
        build_weaver_particlenet(for_inference=True).eval(),
        tuple(jets[0]),
        file,
        input_names=names,
        dynamic_axes={name: {2: "particles"} for name in names},
        dynamo=False,
    )
    session = make_onnx_session(file.getvalue())
    feeds = [dict(zip(names, map(np.asarray, jet), strict=True)) for jet in jets]
    return time_best(lambda: [session.run(None, feed) for feed in feeds], 1)


@register_case("particlenet_scoring")
def time_particlenet_scoring():
    sample = load_top_jets(1056)
    seconds, cold = time_scoring("particlenet", sample)
    peer_seconds = time_particlenet_in_onnxruntime(sample)
    from benchmarks.torch_nets import build_weaver_particlenet

    work, count = "particlenet, scoring", len(sample)
    yield make_row(work, seconds, "onnxruntime, unpadded", peer_seconds, count=count, cold=cold)
    peer_seconds = time_weaver_scoring(
        build_weaver_particlenet(trim=False), list(iterate_weaver_batches(sample[:128], 128))
    )
    yield make_row(work, seconds, "weaver", peer_seconds * count / 128, count=count)


def time_part_scoring(label):
    """weaver gets the jets in order of length, in batches of the size that suits it best."""
    name, options = VARIANTS.get(label, (label, {}))
    sample = load_top_jets(528)
    tagger = jetjax.TrainedTagger(build_random_model(build_default_tagger(name, **options)))
    score_sample = partial(jetjax.compute, tagger, sample)
    cold = time_once(score_sample)
    import torch

    from benchmarks.torch_nets import build_weaver_part

    torch.set_flush_denormal(True)  # as XLA does
    net, sorted_sample = build_weaver_part(**options).eval(), sample[np.argsort(sample.sizes)]

    def make_weaver_scoring(batch_size):
        batches = list(
            iterate_weaver_batches(sorted_sample, batch_size, ("particles", "p4", "mask"))
        )
        return torch.no_grad(lambda: [net(*x) for x in batches])

    peers = map(make_weaver_scoring, (8, 32))
    seconds, *peer_seconds = time_interleaved(score_sample, *peers, rounds=1)
    work, peer = f"{label}, scoring", "weaver, sorted by length"
    yield make_row(work, seconds, peer, min(peer_seconds), count=len(sample), cold=cold)


register_case("part_scoring")(partial(time_part_scoring, "part"))
register_case("part_v3_scoring")(partial(time_part_scoring, "part-v3"))


@register_case("scoring_memory", "particlenet", "part", is_slow=True)
def measure_scoring_memory(name):
    jetjax.compute(build_untrained_tagger(name), load_top_jets(100_000))
    yield make_memory_row(f"scoring 100,000 jets with {name}", get_peak_megabytes())
