"""The runtime against nnU-Net itself."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape
from toys import CLASSES, CPU, REGIONS, make_setup, toy_spec

from nnunet_dpu.runtime import restoration, tiling
from nnunet_dpu.runtime.inference import infer
from nnunet_dpu.runtime.preparation import SCHEMES, prepare
from nnunet_dpu.runtime.resampling import Resize
from nnunet_dpu.scans.grid import Grid

seeds = st.integers(0, 1000)
spacings = st.tuples(*[st.sampled_from([0.7, 1.0, 1.3, 2.0, 5.0])] * 3)


def shapes(low, high):
    return st.tuples(st.integers(low, 9), st.integers(low, high), st.integers(low, high))


@settings(max_examples=120)
@given(
    seeds,
    shapes(1, 70),
    shapes(1, 70),
    spacings,
    spacings,
    st.sampled_from([0, 1, 3]),
    st.sampled_from([0, 1, 3]),
    st.sampled_from([None, True, False]),
)
def test_resampling(seed, old, new, before, after, order, order_z, force):
    volume = np.random.default_rng(seed).standard_normal(old, np.float32)
    options = {"order": order, "order_z": order_z, "force_separate_z": force}
    expected = resample_data_or_seg_to_shape(volume[None], new, before, after, **options)[0]
    np.testing.assert_allclose(Resize((old, new), (before, after), **options)(volume), expected, atol=2e-5)


@given(seeds, shapes(1, 24), spacings, st.sampled_from(SCHEMES), st.booleans(), st.permutations([0, 1, 2]))
def test_cropping_and_normalisation(seed, shape, spacing, scheme, use_mask, transpose):
    rng = np.random.default_rng(seed)
    voxels = rng.integers(1, 255, (2, *shape)) * (rng.random(shape) > 0.2)
    voxels = np.pad(voxels, [(0, 0), (0, seed % 2), (2, 1), (0, 3)]).astype(np.int16)
    assume(np.count_nonzero(voxels) > 8 and min(shape) > 1)
    setup = make_setup(
        dimensions=3,
        channels=2,
        spacing=[1.1, 1.2, 0.9],
        normalization_schemes=[scheme, "ZScoreNormalization"],
        use_mask_for_norm=[use_mask, False],
        plans={"transpose_forward": transpose, "original_median_spacing_after_transp": [1, 1, 1]},
    )
    expected = DefaultPreprocessor(False).run_case_npy(
        voxels, None, {"spacing": spacing}, setup.plans, setup.configuration, setup.dataset
    )[0]
    found = prepare(voxels, Grid(voxels.shape[1:], spacing), toy_spec(setup)).image
    np.testing.assert_allclose(found, expected, atol=1e-5 * max(np.abs(expected).max(), 1))


class Network:
    feature_density = None

    def __init__(self, dimensions, heads, *, normalised):
        torch.manual_seed(0)
        self.module = torch.nn.Sequential((torch.nn.Conv2d, torch.nn.Conv3d)[dimensions - 2](1, heads, 3, padding=1))
        if normalised:  # Each window then answers differently, so that the blending shows.
            self.module.append(torch.nn.GroupNorm(heads, heads))

    def batch_size(self, window):
        return 3

    def __call__(self, images):
        return self.module(torch.from_numpy(images)).detach().numpy()


def run(voxels, spacing, spec, network, *, probabilities=True, **options):
    mask = np.zeros(voxels.shape[1:], np.uint8)
    chances = np.zeros((len(spec.head_labels), *mask.shape), np.float32) if probabilities else None
    infer(prepare(voxels, Grid(mask.shape, spacing), spec), spec, network, mask, chances, **options)
    return mask, chances


@settings(max_examples=25)
@given(
    seeds,
    shapes(3, 60),
    st.sampled_from([(8, 1.6, 1.6), (5, 1.1, 2.3), (11, 2, 2)]),
    st.sampled_from([2, 3]),
    st.booleans(),
    st.booleans(),
)
def test_windows_mirroring_and_restoring(seed, shape, spacing, dimensions, regions, mirror):
    voxels = np.random.default_rng(seed).standard_normal((1, *shape), np.float32)
    setup = make_setup(dimensions=dimensions, labels=REGIONS if regions else CLASSES)
    network = Network(dimensions, len(setup.heads), normalised=True)
    stock = nnUNetPredictor(use_mirroring=mirror, device=CPU, allow_tqdm=False)
    stock.manual_initialization(network.module, setup.plans, setup.configuration, None, setup.dataset, "", (0, 1))
    image, _, facts = DefaultPreprocessor(False).run_case_npy(
        voxels, None, {"spacing": spacing}, setup.plans, setup.configuration, setup.dataset
    )
    logits = stock.predict_sliding_window_return_logits(torch.from_numpy(image))
    expected = convert_predicted_logits_to_segmentation_with_correct_shape(
        logits, setup.plans, setup.configuration, setup.labels, facts, True, 1
    )
    mask, chances = run(voxels, spacing, toy_spec(setup), network, mirror=mirror)
    assert np.percentile(np.abs(chances - expected[1]), 95) < 2e-3  # nnU-Net sums in fp16, which fails in the corners.
    assert (mask == expected[0]).mean() > 0.99


@given(seeds, shapes(3, 60), st.sampled_from([(8, 1.6, 1.6), (5, 0.6, 2.3), (3, 3, 3), (11, 6, 0.5)]), st.booleans())
def test_skipping_background_changes_nothing(seed, shape, spacing, regions):
    rng = np.random.default_rng(seed)
    voxels = np.ones((1, *shape), np.float32)
    voxels[0, *rng.integers(shape, size=(2, 3)).T] = 50
    spec, network = (
        toy_spec(make_setup(dimensions=3, labels=REGIONS if regions else CLASSES)),
        Network(3, 4 - regions, normalised=False),
    )
    network.module[0].bias.data[:] = torch.tensor([0, -0.5, -0.5, -0.5][regions:])
    assert np.array_equal(
        run(voxels, spacing, spec, network, probabilities=False)[0], run(voxels, spacing, spec, network)[0]
    )


@pytest.mark.parametrize("stride", [None, [2, 4, 4]])
def test_a_tight_memory_limit_changes_nothing(monkeypatch, stride):
    voxels = np.random.default_rng(0).standard_normal((1, 30, 70, 50), np.float32)
    spec = replace(toy_spec(make_setup(dimensions=3, patch_size=[16, 32, 32])), stride=stride)
    arguments = voxels, (7, 1.3, 1.9), spec, Network(3, 4, normalised=stride is None)
    expected = run(*arguments)[1]
    for module, limit in [(tiling, "WINDOW_VALUES"), (tiling, "PENDING_BYTES"), (restoration, "SLAB_VALUES")]:
        monkeypatch.setattr(module, limit, 0)
    monkeypatch.setattr(restoration, "BLOCK_VALUES", 2**13)
    np.testing.assert_allclose(run(*arguments)[1], expected, atol=1e-5)
