"""Training steps and epochs of the PyTorch counterpart of each tagger."""

from functools import partial

import numpy as np
import torch

from benchmarks import torch_nets
from jetjax.diagnostics.check_cases import build_default_tagger
from jetjax.features.jetclass import select_hardest

MIN_PADDED_LENGTH = 17  # ParticleNet needs each particle and 16 neighbors
# On a CPU, `torch.compile` makes weaver's ParticleNet 1.7 times as fast, L-GATr-slim 1.9 times,
# and ParT slower.
COMPILED_ON_CPU = "particlenet", "lgatr"


def build_net(name, **weaver_options):
    """Return the PyTorch counterpart of the net of tagger `name`."""
    builders = {
        "nbody": torch_nets.build_nbody,
        "tjet": partial(torch_nets.build_dense, (63, 128), (0.0,)),
        "efp": partial(torch_nets.build_dense, (101,), ()),
        "cnn": partial(torch_nets.build_cnn, 37),
        "cnn1": partial(torch_nets.build_cnn1, 37),
        "2pcnn": partial(torch_nets.TwoParticle, 3),
        "2pcnn-full": partial(torch_nets.TwoParticle, 3, tracks=True),
        "2pcnn-plus": partial(torch_nets.TwoParticle, 5),
        "pfn": partial(torch_nets.FlowNet, 5),
        "efn": partial(torch_nets.FlowNet, 2),
        "transformer": torch_nets.Transformer,
        "part": partial(torch_nets.build_weaver_part, **weaver_options),
        "particlenet": partial(torch_nets.build_weaver_particlenet, trim=False, **weaver_options),
        "lgatr": torch_nets.build_lgatr,
    }
    return builders[name]()


def compute_inputs(name, jets, length):
    """Return the arrays that `build_net(name)` takes for `jets`, cropped to `length` particles.

    Dense and pair nets get random values, on which their time does not depend.
    """

    def make_noise(*shape):
        return np.random.default_rng().standard_normal((len(jets), *shape), np.float32)

    if width := {"nbody": 21, "tjet": 63, "efp": 101}.get(name):
        return [make_noise(width)]
    if name.startswith("2pcnn"):
        inputs = [make_noise(length, 5 if name == "2pcnn-plus" else 3), jets.mask.sum(axis=1)]
        if name == "2pcnn-full":
            track_counts = (jets.charge != 0).sum(axis=1)
            inputs += [make_noise(max(4, track_counts.max()), 7), track_counts]
        return inputs
    features = build_default_tagger(name).features(jets)
    if name in ("cnn", "cnn1"):
        return [np.asarray(features["image"])[:, None]]
    if name == "lgatr":
        features = features | {"p4": features["momenta"]}
    if name == "part":
        features = features | {"p4": select_hardest(jets, features["mask"].shape[1], jets.p4)[1]}
    features = {key: np.asarray(x)[:, :length] for key, x in features.items() if x.ndim > 1}
    if name in ("pfn", "efn"):
        return [features["particles"], features["weights"]]
    if name == "transformer":
        return [features["particles"], features["pairs"][:, :, :length], features["mask"]]
    keys = ("points", "particles") if name == "particlenet" else ("particles", "p4")
    return [*(features[key].mT for key in keys), features["mask"][:, None].astype(np.float32)]


def convert_to_tensors(arrays, device="cpu"):
    return [torch.tensor(np.ascontiguousarray(x), device=device) for x in arrays]


def make_train_step(name, net, bfloat16=False):
    """Return `step(labels, *inputs)`, which takes one training step of `net`."""
    if name == "cnn1":
        optimizer = torch.optim.Adadelta(net.parameters())
    else:
        optimizer = torch.optim.Adam(net.parameters(), fused=True)

    def take_step(labels, *inputs):
        optimizer.zero_grad()
        with torch.autocast(labels.device.type, torch.bfloat16, enabled=bfloat16):
            loss = torch.nn.functional.cross_entropy(net(*inputs), labels)
        loss.backward()
        optimizer.step()

    return take_step


def make_torch_step(name, jets, device="cpu", bfloat16=False, compiled=False, **weaver_options):
    """Return a function that takes one training step on `jets`."""
    net = build_net(name, use_amp=bfloat16, compile_model=compiled, **weaver_options).to(device)
    if compiled:
        # CUDA graphs remove the launch overhead of the small nets. weaver does not use them.
        mode = "default" if name in ("part", "particlenet") else "reduce-overhead"
        net = torch.compile(net, mode=mode, dynamic=False)
    inputs = convert_to_tensors(compute_inputs(name, jets, jets.slots), device)
    labels = torch.arange(len(jets), device=device) % 2
    return partial(make_train_step(name, net, bfloat16), labels, *inputs)


def make_bucketed_batches(name, sample, batch_size, bucket_count, padded_length):
    """Return the labels and inputs of each batch, cropped to its longest jet.

    As in weaver, the jets of a batch are drawn from one of `bucket_count` quantiles of the length.
    """
    generator, batches = np.random.default_rng(0), []
    for bucket in np.array_split(np.argsort(sample.sizes), bucket_count):
        bucket = generator.permutation(bucket)
        for rows in np.split(bucket, range(batch_size, len(bucket), batch_size)):
            length = max(MIN_PADDED_LENGTH, sample.sizes[rows].max())
            inputs = compute_inputs(name, sample[rows].padded(padded_length), length)
            batches.append(convert_to_tensors([sample.labels[rows].astype(np.int64), *inputs]))
    return batches


def make_torch_epoch(name, train, validation, batch_size, bucket_count, **weaver_options):
    """Return a function that trains on the sample `train` and then validates."""
    torch.set_flush_denormal(True)  # as XLA does
    padded_length = max(MIN_PADDED_LENGTH, train.sizes.max(), validation.sizes.max())
    train_batches, validation_batches = (
        make_bucketed_batches(name, sample, batch_size, bucket_count, padded_length)
        for sample in (train, validation)
    )
    net = build_net(name, **weaver_options)
    take_step = make_train_step(name, net)
    if name in COMPILED_ON_CPU:
        # Each length takes a minute to compile. The time is at least linear in the length, so all
        # batches get the mean. Validation is a twentieth of the time, and stays eager.
        length = round(np.mean([batch[-1].shape[-1] for batch in train_batches]))
        train_batches = [
            [labels, *(torch.nn.functional.pad(x, (0, length - x.shape[-1])) for x in inputs)]
            for labels, *inputs in train_batches
        ]
        take_step = make_train_step(name, torch.compile(net, dynamic=False))

    def run_epoch():
        net.train()
        for batch in train_batches:
            take_step(*batch)
        net.eval()
        with torch.no_grad():
            for labels, *inputs in validation_batches:
                torch.nn.functional.cross_entropy(net(*inputs), labels)

    take_step(*train_batches[0])  # compiles, and allocates the optimizer's state
    return run_epoch
