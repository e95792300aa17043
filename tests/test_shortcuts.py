"""What makes prediction fast leaves the masks of the plain computation."""

import itertools
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from toys import make_setup, toy_spec

from nnunet_dpu.architectures.dpunet import DPUNet
from nnunet_dpu.architectures.spec import NetworkSpec
from nnunet_dpu.export.cpu_graph import with_cpu_graph
from nnunet_dpu.export.graph import Ensemble, pack, trace
from nnunet_dpu.export.quantization import quantize
from nnunet_dpu.runtime import Segmenter, engine, restoration, tiling
from nnunet_dpu.runtime.engine import Engine, graph_for, metadata
from nnunet_dpu.runtime.inference import infer
from nnunet_dpu.runtime.logits import CellLogits, Head
from nnunet_dpu.runtime.preparation import prepare
from nnunet_dpu.runtime.resampling import Resize
from nnunet_dpu.scans.grid import Grid
from nnunet_dpu.scans.scan import scan_from_array

seeds = st.integers(0, 2**32 - 1)
SPEC = replace(toy_spec(make_setup(dimensions=3)), spacing=[1, 1, 1], native_spacing=[1, 1, 1])


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


def resize(old, new, order=1):
    return Resize((old, new), ([1] * 3, [1] * 3), order=order, order_z=0, force_separate_z=False)


def restored(logits, back, regions=False, first_label=0, threads=1):
    labels = [0, *range(first_label + 1, 999)][regions:][: len(logits)]
    spec = replace(SPEC, regions=regions, head_labels=labels)
    mask = np.zeros([axis.new for axis in back.axes], np.min_scalar_type(labels[-1]))
    tile = tuple(slice(0, size) for size in mask.shape)
    read = logits[:, *(axis.sources(part) for axis, part in zip(back.axes, tile))]
    restoration.restore(read, tile, back, spec, mask, None, threads)
    return mask, np.array(labels)


def assert_plain(mask, labels, logits, regions=False):
    """Against scipy on every head in doubles, wherever rounding cannot decide."""
    zoom = np.divide(mask.shape, logits.shape[1:])
    fine = np.array([ndimage.zoom(x, zoom, float, 1, mode="nearest", grid_mode=True) for x in logits])
    if regions:
        expected, clear = ((fine > 0).T * labels).max(-1).T, np.abs(fine).min(0) > 1e-4
    else:
        expected, clear = labels[fine.argmax(0)], np.diff(np.sort(fine, 0)[-2:], axis=0)[0] > 1e-4
    assert clear.mean() > 0.9
    assert np.array_equal(mask[clear], expected[clear])


def organs(rng, cells, cell, heads, signed):
    """Smooth features with lone bright cells, and a head whose voxels differ enough to draw one-voxel structures."""
    features = 6 * ndimage.gaussian_filter(rng.standard_normal((*cells, 5)), [1, 1, 1, 0])
    features += 8 * (rng.random(features.shape) < 0.01)
    weights = rng.standard_normal((heads, 1, 1, 1, 5)) + 0.4 * rng.standard_normal((heads, *cell, 5))
    biases = rng.normal(0, 0.3, (heads, *cell)) - rng.uniform(0, 6, (heads, 1, 1, 1))
    biases[0] = 0
    features = features if signed else np.abs(features)
    plain = np.einsum("zyxf,hijkf->hziyjxk", features, weights) + biases[:, None, :, None, :, None]
    head = Head(weights.astype(np.float32), biases.astype(np.float32))
    return CellLogits.whole(features.astype(np.float32), head), plain.reshape(heads, *np.multiply(cells, cell))


@settings(max_examples=60)
@given(seeds, triples(1, 7), triples(1, 2), triples(3, 36), st.integers(2, 24), *[st.booleans()] * 3)
def test_labels_are_those_of_every_head_at_every_voxel(seed, cells, cell, shape, heads, signed, regions, stock):
    lazy, plain = organs(np.random.default_rng(seed), cells, cell, heads, signed)
    logits = plain.astype(np.float32) if stock else lazy
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(restoration, "BLOCK_VALUES", 100 * heads)
        mask, labels = restored(logits, resize(plain.shape[1:], shape), regions, 250 * (seed % 2), 1 + seed % 3)
    assert_plain(mask, labels, plain, regions)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("lazy", [False, True])
def test_a_wall_that_wins_only_between_voxels_is_found(axis, lazy):
    logits = np.zeros((4, 6, 6, 6), np.float32)
    logits[1, :3], logits[1, 3:], logits[2], logits[3] = 9, -9, 2, -20
    logits[0] = -logits[1]
    logits = np.moveaxis(logits, 1, axis + 1)
    head = Head(np.eye(4, dtype=np.float32)[:, None, None, None], np.zeros((4, 1, 1, 1), np.float32))
    given = CellLogits.whole(np.moveaxis(logits, 0, -1), head) if lazy else logits
    mask, labels = restored(given, resize((6, 6, 6), (30, 30, 30)))
    assert 2 not in logits.argmax(0)
    assert (mask == 2).sum() == 2 * 30 * 30
    assert_plain(mask, labels, logits)


@given(seeds, triples(2, 6), triples(1, 2), triples(0, 1), triples(1, 3))
def test_any_part_of_the_logits_can_be_computed(seed, cells, cell, starts, steps):
    lazy, plain = organs(np.random.default_rng(seed), cells, cell, 3, True)
    box = [slice(start, None, step) for start, step in zip(starts, steps)]
    np.testing.assert_allclose(np.asarray(lazy[:, *box]), plain[:, *box], atol=1e-4)


@given(seeds, triples(2, 30), triples(2, 30), st.permutations(range(3)), st.sampled_from([0, 1, 3]))
def test_resizing_is_the_same_however_a_scan_lies_in_memory(seed, old, new, axes, order):
    volume = np.random.default_rng(seed).integers(-1000, 1000, old, np.int16)
    stored = np.ascontiguousarray(volume[::-1].transpose(axes)).transpose(np.argsort(axes))[::-1]
    expected = resize(old, new, order)(volume.clip(-500, 700).astype(np.float32))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nnunet_dpu.runtime.resampling._SLAB_VOXELS", 100)
        np.testing.assert_allclose(resize(old, new, order)(stored, (-500, 700), 2), expected, atol=2e-3)
    assert np.array_equal(stored, volume)


@given(triples(1, 400), triples(5, 9), st.sampled_from([(8, 8, 8), (2, 8, 4)]), st.sampled_from([None, 2.0, 32.0]))
def test_windows_fit_cover_and_share_a_pooling_grid(shape, cells, stride, density):
    patch = np.multiply(cells, stride).tolist()
    sizes, starts = tiling.window_starts(shape, patch, stride, 118, density)
    assert np.prod(sizes) <= (tiling.WINDOW_FEATURES / density if density else tiling.WINDOW_VALUES / 150)
    for length, planned, step, size, along in zip(shape, patch, stride, sizes, starts):
        assert along[0] <= 0 < length <= along[-1] + size
        assert not np.any(np.diff(along) % step)
        assert np.all(
            size - np.diff(along) >= (tiling.WIDE_OVERLAP * step if density == 2 else planned * tiling.OVERLAP)
        )


@pytest.fixture(scope="module", params=["fast", "two folds"])
def student(request, tmp_path_factory):
    """A torch network, its graph and its spec. Between them the two have every operator that is sliced."""
    fast = request.param == "fast"
    design = NetworkSpec(
        kernels=[[3, 3, 3]] * 2 if fast else [[1, 3, 3], [3, 1, 3]],
        strides=[[2, 2, 2]] * 2 if fast else [[1, 1, 1], [1, 2, 2]],
        widths=[8, 12],
        blocks=["plain", "dp"] if fast else ["single", "dilated"],
        encoder="unet",
        fusion="add" if fast else "concat",
        windows=[[0.2, 0.5]] if fast else None,
    )
    torch.manual_seed(0)
    network = Ensemble([DPUNet(design, 1, 4) for _ in range(2 - fast)]).requires_grad_(False)
    for parameter in network.parameters():
        torch.nn.init.kaiming_normal_(parameter) if parameter.ndim > 1 else parameter.add_(torch.randn(1) / 9)
    spec = replace(SPEC, patch=[16] * 3, stride=np.prod(design.strides, 0).tolist(), trained_on=None)
    return network, trace(network, spec, tmp_path_factory.mktemp("student")), spec


def on_cpu(graph, spec):
    content = pack(graph, spec)
    return Engine(graph_for("cpu", content, metadata(content)), device="cpu", threads=1)


def test_the_sliced_graph_is_the_network(student):
    network, plain, spec = student
    sliced = on_cpu(with_cpu_graph(plain, spec), spec)
    assert sliced.feature_density
    for cells in [(1, 1, 1), (2, 5, 3), (7, 1, 2)]:
        image = torch.randn(1, 1, *np.multiply(cells, spec.stride))
        np.testing.assert_allclose(np.asarray(sliced(image.numpy())), network(image), atol=2e-4)


def test_slicing_keeps_what_int8_computes(student, tmp_path):
    network, plain, spec = student
    images, bodies = torch.randn(3, 1, 1, 12, 16, 20), []

    def quantizer(body):
        bodies.append(quantize(body, images.numpy(), tmp_path))
        return bodies[-1]

    both = with_cpu_graph(plain, spec, quantizer)
    assert both.graph == plain.graph  # What a GPU runs.
    (found,) = on_cpu(both, spec)(images[0].numpy())
    features = onnxruntime.InferenceSession(bodies[0].SerializeToString()).run(None, {"image": images[0].numpy()})[0]
    assert np.abs(found.features - np.moveaxis(features[0], 0, -1)).mean() < 0.002 * features.max()
    assert 0 < np.abs(np.asarray(found) - network(images[0])[0].numpy()).mean() < 0.1 * network(images[0]).std()


@pytest.mark.parametrize(("mirror", "sliding_window"), list(itertools.product([False, True], repeat=2)))
def test_a_file_predicts_the_same_with_and_without_its_cpu_graph(student, tmp_path, mirror, sliding_window):
    _, plain, spec = student
    voxels, results = np.random.default_rng(0).standard_normal((14, 19, 23), np.float32), []
    for graph in (plain, with_cpu_graph(plain, spec)):
        (tmp_path / "m.onnx").write_bytes(pack(graph, spec))
        segmenter = Segmenter(tmp_path / "m.onnx", mirror=mirror, sliding_window=sliding_window)
        scans = [scan_from_array(voxels, (1.3, 0.7, 1.1))]
        results.append((segmenter.segment_scans(scans).mask, segmenter.segment_scans(scans, probabilities=True)))
    (mask, full), (fast_mask, fast_full) = results
    assert len(np.unique(mask)) > 1
    assert min((mask == other).mean() for other in (full.mask, fast_mask, fast_full.mask)) > 0.9995
    np.testing.assert_allclose(fast_full.probabilities, full.probabilities, atol=2e-4)


class Blur:
    """A student that sees two voxels each way, and labels what is brighter than `level`."""

    feature_density = 1.0

    def __init__(self, level):
        self.head = Head(np.float32([0, 1]).reshape(2, 1, 1, 1, 1), np.float32([0, -level]).reshape(2, 1, 1, 1))
        self.voxels = 0

    def batch_size(self, window):
        return 1

    def __call__(self, images):
        self.voxels += images.size
        return [CellLogits.whole(ndimage.uniform_filter(images[0, 0], 5, mode="constant")[..., None], self.head)]


@given(seeds, st.sampled_from([(1, 1, 1), (0.6, 1, 1.5)]), st.sampled_from([0.5, -4]), st.sampled_from([2**14, 2**26]))
def test_windows_and_leaving_out_air_change_no_label(seed, spacing, level, room):
    rng, voxels = np.random.default_rng(seed), np.full((1, 70, 66, 45), -1000, np.int16)
    corner = rng.integers(0, np.array(voxels.shape[1:]) - 9)
    voxels[0, *map(slice, corner, corner + 10)] = rng.integers(400, 600, (10, 10, 10))
    channels = toy_spec(make_setup(dimensions=3, normalization_schemes=["CTNormalization"])).channels
    spec = replace(SPEC, channels=channels, head_labels=[0, 1], patch=[24] * 3, stride=[4] * 3)
    prepared, network = prepare(voxels, Grid(voxels.shape[1:], spacing), spec), Blur(level)
    mask = np.zeros(voxels.shape[1:], np.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "WINDOW_FEATURES", room)
        infer(prepared, spec, network, mask)
    assert mask.any()
    if room > prepared.image.size:
        assert (network.voxels < prepared.image.size) == (level > 0)  # At -4, air is labelled too.
    assert_plain(mask, np.arange(2), np.asarray(Blur(level)(prepared.image[None])[0]))


def test_what_cuda_is_asked_to_run(student, tmp_path, monkeypatch):
    """With the CPU in the GPU's place: no search by timing, and weights and biases that are floats from the start."""
    _, plain, spec = student
    image, asked, start = np.ones((1, 1, 8, 8, 8), np.float32), [], engine._session

    def on_the_cpu(model, options, provider):
        asked.append(provider)
        options.optimized_model_filepath = str(tmp_path / "run.onnx")
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        session = start(model, options, "CPUExecutionProvider")
        session.get_providers = lambda: ["CUDAExecutionProvider"]
        return session

    content = pack(quantize(plain, [image, -image], tmp_path), spec)
    monkeypatch.setattr(engine, "_session", on_the_cpu)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    assert np.isfinite(Engine(content, device="cuda:1", threads=1)(image)).all()
    assert asked == [("CUDAExecutionProvider", {"device_id": 1, "cudnn_conv_algo_search": "HEURISTIC"})]
    graph = onnx.load(tmp_path / "run.onnx").graph
    floats = {each.name for each in graph.initializer if each.data_type == onnx.TensorProto.FLOAT}
    assert set() < {name for node in graph.node if node.op_type == "Conv" for name in node.input[1:]} <= floats
