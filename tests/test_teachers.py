"""The teachers that users bring."""

import io
import os
import runpy
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.training.nnUNetTrainer.variants.network_architecture.nnUNetTrainerBN import nnUNetTrainerBN
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from PIL import Image
from toys import CLASSES, CPU, REGIONS, make_setup, save

from nnunet_dpu.distillation.teacher import Teacher
from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import read_json, write_json
from nnunet_dpu.trained.checkpoint import load_checkpoint
from nnunet_dpu.trained.description import describe
from nnunet_dpu.trained.location import locate
from nnunet_dpu.trained.model import Setup, TrainedModel
from nnunet_dpu.trained.schema import read_dataset_json
from nnunet_dpu.trainers.base import DPUTrainer

FINAL = "fold_0/checkpoint_final.pth"


def open_model(path):
    return TrainedModel.load(locate(path))


@pytest.mark.parametrize("residual", [False, True])
def test_every_way_to_name_a_model(workspace, tmp_path, residual):
    folder = workspace(residual=residual).teacher()
    archive = shutil.make_archive(tmp_path / "model", "zip", tmp_path / "results")
    lone = shutil.copy(folder / FINAL, tmp_path / "lone.pth")
    assert (
        len({open_model(Path(path)).digest() for path in (folder, folder / "fold_0", folder / FINAL, archive, lone)})
        == 1
    )


def test_old_plans_half_weights_and_numpy_1(workspace):
    folder = workspace().teacher(trainer="nnUNetTrainer_5epochs")
    plans, checkpoint = read_json(folder / "plans.json"), torch.load(folder / FINAL, weights_only=False)
    network = plans["configurations"]["2d"].pop("architecture")["arch_kwargs"]
    plans["configurations"]["2d"] |= {
        "UNet_class_name": "PlainConvUNet",
        "UNet_base_num_features": 8,
        "unet_max_num_features": 16,
        "n_conv_per_stage_encoder": [1] * 4,
        "n_conv_per_stage_decoder": [1] * 3,
        "num_pool_per_axis": [3, 3],
        "pool_op_kernel_sizes": network["strides"],
        "conv_kernel_sizes": network["kernel_sizes"],
    }
    write_json(folder / "plans.json", plans)
    setup = make_setup()
    setup.configuration.network_arch_init_kwargs["features_per_stage"] = [8, 16, 16, 16]
    weights = nnUNetTrainer.build_network_architecture(setup.plans, setup.configuration, 1, 4).half().state_dict()
    torch.save(checkpoint | {"network_weights": weights}, folder / "new.pth")
    with zipfile.ZipFile(folder / "new.pth") as new, zipfile.ZipFile(folder / FINAL, "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
    with pytest.warns(UserWarning, match="old nnU-Net plans"):
        loaded = open_model(folder).networks["0"].state_dict()
    assert all(torch.equal(loaded[name], tensor.float()) for name, tensor in weights.items())


def test_refusals(workspace, tmp_path):
    folder = workspace().teacher()

    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"network_weights": Code()}, tmp_path / "code.pth")
    (tmp_path / "short.pth").write_bytes((folder / FINAL).read_bytes()[:5000])
    for name in ("old.model", "empty.pth", "broken.zip"):
        (tmp_path / name).touch()
    messages = {
        "code.pth": "would run",
        "short.pth": "truncated",
        "empty.pth": "truncated",
        "old.model": "v1",
        "broken.zip": "not a zip",
        "none": "does not exist",
    }
    for name, message in messages.items():
        with pytest.raises(DPUError, match=message):
            open_model(tmp_path / name)
    assert not (tmp_path / "ran").exists()
    (folder / "plans.json").write_text((folder / "plans.json").read_text().replace("torch.nn.LeakyReLU", "os.mkdir"))
    with pytest.raises(DPUError, match="is code"):
        open_model(folder)


def flipped(data, index, bit):
    return data[:index] + bytes([data[index] ^ 1 << bit]) + data[index + 1 :]


def test_no_flipped_bit_changes_a_weight():
    weights, file = torch.arange(1.0, 40), io.BytesIO()
    torch.save({"network_weights": weights, "trainer_name": "a", "init_args": {"configuration": "2d"}}, file)
    data, refused = file.getvalue(), 0
    for index in range(len(data)):  # Bit 4 is also the zip's flag for a folder.
        try:
            assert torch.equal(load_checkpoint(io.BytesIO(flipped(data, index, 4)), "it")["network_weights"], weights)
        except DPUError:
            refused += 1
    assert weights.nbytes < refused < len(data)


@pytest.mark.parametrize("zipped", [True, False])
def test_checkpoints_without_checksums_load(tmp_path, zipped):
    checkpoint = {"network_weights": {}, "trainer_name": "a", "init_args": {"configuration": "2d"}}
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(checkpoint, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    assert load_checkpoint(tmp_path / "a.pth", "it") == checkpoint


def test_a_damaged_zip_is_named(workspace, tmp_path):
    space = workspace()
    space.teacher(0)
    archive = Path(shutil.make_archive(tmp_path / "model", "zip", space.teacher(1)))
    data = archive.read_bytes()
    with zipfile.ZipFile(archive) as whole:
        starts = [m.header_offset + 30 + len(m.filename) for m in whole.infolist() if not m.is_dir()]
    comment_length = data.index(b"PK\x01\x02") + 33
    for index in [*starts, *(start + 40 for start in starts), data.rindex(b"final.pth"), comment_length]:
        archive.write_bytes(flipped(data, index, 1))
        with pytest.raises(DPUError, match=r"model\.zip.* damaged"):
            open_model(archive)


def without_each_key(content):
    for key, value in content.items():
        yield key, {other: kept for other, kept in content.items() if other != key}
        if isinstance(value, dict) and key not in ("labels", "channel_names"):
            yield from ((inner, content | {key: rest}) for inner, rest in without_each_key(value))


@pytest.mark.filterwarnings("ignore:Detected old")
@pytest.mark.parametrize("name", ["plans.json", "dataset.json"])
def test_a_missing_key_is_named_or_not_needed(workspace, name):
    folder = workspace().teacher(setup=make_setup(labels=REGIONS, normalization_schemes=["CTNormalization"]))
    images, optional = torch.randn(1, 1, 32, 32), set()
    expected = open_model(folder).networks["0"](images)
    for key, content in without_each_key(read_json(folder / name)):
        write_json(folder / name, content)
        try:
            model = open_model(folder)
        except DPUError as error:
            assert name in str(error)
            assert key in str(error).replace(str(folder), "")
        else:
            if key != "order":  # Its default is one that the runtime refuses, by name.
                describe(model, None)
            assert torch.equal(model.networks["0"](images), expected)
            optional.add(key)
    defaults = {
        "is_seg",
        "order",
        "order_z",
        "force_separate_z",
        "dropout_op_kwargs",
        "nonlin_kwargs",
        "inplace",
        "eps",
    }
    assert optional <= defaults | {"label_manager", "numTraining"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": {"0": "background", "1": "liver"}}, '"labels" .* Decathlon'),
        ({"labels": {"liver": 1}}, '"background": 0'),
        ({"labels": {"background": 0, "liver": 2}}, "no gap"),
        ({"labels": {"background": 0, "liver": None}}, '"labels.liver" has None'),
        ({"labels": {"background": 0, "ignore": 1, "liver": 1}}, '"ignore" .* must be 2'),
        ({"channel_names": {"1": "CT"}}, '"channel_names" must count from 0'),
    ],
)
def test_a_wrong_dataset_json_is_named(tmp_path, change, message):
    write_json(tmp_path / "dataset.json", make_setup().dataset | change)
    with pytest.raises(DPUError, match=rf"dataset\.json: .*{message}"):
        read_dataset_json(tmp_path / "dataset.json")


def test_labels_in_quotes_are_numbers(workspace):
    quoted = make_setup(labels={name: str(value) for name, value in CLASSES.items()})
    setup = open_model(workspace().teacher(setup=quoted)).setup
    assert setup.dataset["labels"] == CLASSES
    assert setup.describe() == quoted.describe()


RELU_TRAINER = """
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

class nnUNetTrainerMine(nnUNetTrainer):
    @staticmethod
    def build_network_architecture(plans_manager, configuration, *arguments):
        configuration.network_arch_init_kwargs["nonlin"] = "torch.nn.ReLU"
        return nnUNetTrainer.build_network_architecture(plans_manager, configuration, *arguments)
"""


def test_a_trainer_builds_its_network_if_it_is_installed_and_else_the_plans_do(
    workspace, tmp_path, monkeypatch, caplog
):
    space, images = workspace(), torch.randn(1, 1, 32, 32)
    stock, folder = open_model(space.teacher()).networks["0"](images), space.teacher(trainer="nnUNetTrainerMine")
    assert torch.equal(open_model(folder).networks["0"](images), stock)
    assert "nnUNetTrainerMine, which is not installed" in caplog.text
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/mine.py").write_text(RELU_TRAINER)
    monkeypatch.setenv("nnUNet_extTrainer", str(tmp_path / "mine"))
    assert not torch.equal(open_model(folder).networks["0"](images), stock)


PUBLIC = {  # The trainer, the configuration, and whether the weights are those of the plans' network.
    "autopet3_lesiontracer": ("autoPET3_Trainer", "3d_fullres", True),
    "autopet4_baseline": ("nnUNetTrainer", "3d_fullres", True),
    "brats2023_winner": ("nnUNetTrainer", "3d_fullres", True),
    "brats2023_winner_bn": ("nnUNetTrainerBN_BS5_RBT_DS_BD_PS", "3d_fullres_BN_BS5_RBT_DS_BD_PS", False),
    "brats2024_swinunetr": ("nnUNetTrainer_SwinUNETR", "3d_fullres_SwinUNETR", False),
    "ecg_digitiser": ("nnUNetTrainer", "2d", True),
    "flare23_stunet": ("STUNetTrainer_base_ep2k", "3d_fullres", False),
    "panorama_pdac": ("nnUNetTrainer_Loss_CE_checkpoints", "3d_fullres", True),
    "raspdam_rgb": ("nnUNetTrainer", "2d", True),
    "vesuvius_tiff3d": ("nnUNetTrainerMedialSurfaceRecall_MuSGD", "3d_fullres", True),
}


def scans_for(setup, folder):
    """Two small scans of noise, in the model's own format."""
    folder.mkdir()
    ending, channels, rng = setup.dataset["file_ending"], len(setup.channels), np.random.default_rng(0)
    for case in "ab":
        if ending == ".png":
            Image.fromarray(rng.integers(255, size=(40, 48, channels), dtype=np.uint8).squeeze()).save(
                folder / f"{case}_0000.png"
            )
        elif ending == ".tif":
            tifffile.imwrite(folder / f"{case}_0000.tif", rng.integers(255, size=(12, 20, 24), dtype=np.uint8))
        else:
            for channel in range(channels):
                save(folder / f"{case}_{channel:04d}.nii.gz", rng.normal(0, 400, (24, 20, 6)).astype(np.float32))
    return folder


@pytest.mark.filterwarnings("ignore:Detected old")
@pytest.mark.parametrize("name", PUBLIC)
def test_public_models_teach_or_are_refused_by_name(real_data, tmp_path, until_export, name):
    trainer, configuration, stock = PUBLIC[name]
    plans, dataset = (read_json(real_data / "plans" / name / file) for file in ("plans.json", "dataset.json"))
    for entry in plans["configurations"].values():
        entry["unet_max_num_features"] = 2
        if options := entry.get("architecture", {}).get("arch_kwargs"):
            options["features_per_stage"] = [2] * options["n_stages"]
    stride = np.prod(PlansManager(plans).get_configuration(configuration).pool_op_kernel_sizes, 0).tolist()
    plans["configurations"][configuration]["patch_size"] = patch = [*stride[:-1], 2 * stride[-1]]
    write_json(tmp_path / "plans.json", plans)
    write_json(tmp_path / "dataset.json", dataset)
    setup = Setup(PlansManager(plans), configuration, dataset)
    kind = nnUNetTrainer if stock else nnUNetTrainerBN  # Batch norm stands in for any network but the plans'.
    network = kind.build_network_architecture(
        setup.plans, setup.configuration, len(setup.channels), len(setup.heads), False
    ).eval()
    arguments = {"configuration": configuration}
    torch.save(
        {"network_weights": network.state_dict(), "trainer_name": trainer, "init_args": arguments}, tmp_path / "a"
    )
    if stock:
        model, images = open_model(tmp_path / "a"), torch.randn(1, len(setup.channels), *patch)
        assert torch.equal(model.networks["all"](images), network(images))
        write_json(
            tmp_path / "settings.json",
            {"epochs": 1, "iterations_per_epoch": 1, "val_iterations_per_epoch": 1, "teacher_share": 0},
        )
        options = ["--settings", tmp_path / "settings.json", "-o", tmp_path / "m.onnx"]
        options += ["--orientation", "LPS"] * setup.dataset["file_ending"].startswith(".nii")
        assert until_export(tmp_path / "a", "--images", scans_for(setup, tmp_path / "scans"), *options)[1] == 1
        (final,) = tmp_path.glob("m.work/**/checkpoint_final.pth")
        (terms,) = load_checkpoint(final, final)["dpu"]["terms"]
        assert list(terms)[:2] == ["supervised", "kd"]
        assert np.isfinite(list(terms.values())).all()
    else:
        with pytest.raises(DPUError, match=f"{trainer}, which is not installed.*nnUNet_extTrainer"):
            open_model(tmp_path / "a")


NEGATING_TRAINER = """
from nnunet_dpu.trainers.base import DPUTrainer

class nnUNetTrainerNegated(DPUTrainer):
    @staticmethod
    def build_network_architecture(plans_manager, *arguments):
        network = DPUTrainer.build_network_architecture(plans_manager, *arguments)
        network.decoder.seg_layers[0].register_forward_hook(lambda _, __, logits: -logits)
        return network
"""


def test_a_students_own_forward_pass_is_kept(workspace, tmp_path, monkeypatch):
    space, file = workspace(), tmp_path / "mine/negated.py"
    file.parent.mkdir()
    file.write_text(NEGATING_TRAINER)
    trainer = runpy.run_path(file)["nnUNetTrainerNegated"](space.plans(), "2d", 0, space.setup.dataset, CPU)
    trainer.run_training()
    with pytest.raises(DPUError, match="nnUNet_extTrainer"):
        open_model(Path(trainer.output_folder))
    monkeypatch.setenv("nnUNet_extTrainer", str(file.parent))
    images = torch.randn(2, 1, 32, 32)
    torch.testing.assert_close(
        open_model(Path(trainer.output_folder)).networks["0"](images), trainer.student(images)[0]
    )


def test_a_plain_student_opens_without_its_trainer(workspace):
    space = workspace()
    trainer = type("nnUNetTrainerGone", (DPUTrainer,), {})(space.plans(), "2d", 0, space.setup.dataset, CPU)
    trainer.run_training()
    assert open_model(Path(trainer.output_folder)).trainer == "nnUNetTrainerGone"


@pytest.mark.parametrize("supervised", [True, False])
def test_coarse_targets_come_only_from_trained_heads(workspace, supervised):
    network = open_model(workspace().teacher(supervised=supervised)).networks["0"]
    images = torch.randn(2, 1, 32, 32)
    found = Teacher([network], CPU, 2)(images, [(32, 32), (16, 16), (8, 8)])
    network.decoder.deep_supervision = True
    fine, middle, _ = network(images)
    expected = [
        fine,
        middle if supervised else torch.nn.functional.avg_pool2d(fine, 2),
        torch.nn.functional.avg_pool2d(fine, 4),
    ]
    torch.testing.assert_close(found.logits, expected, atol=1e-4, rtol=1e-4)
    assert [features.shape[2] for features in found.features] == [32, 16, 8]


def test_finding_one(workspace):
    space = workspace()
    space.teacher(fold=1)
    space.teacher(fold="all")
    with pytest.raises(DPUError, match="nnUNetv2_train Dataset001_Toy 2d 0"):
        space.train()
    space.teacher(mirror=None)
    space.train("DPU")
    trainer = space.train()
    assert trainer.inference_allowed_mirroring_axes is None
    assert not trainer.batches.training.mirror_axes
    assert not trainer.record["leaked"]
    space.teacher(trainer="nnUNetTrainer_5epochs")
    with pytest.raises(DPUError, match=r"(?s)Several.*_5epochs"):
        space.train("DPUMAVKD")


def test_several_folds_teach_together_where_nothing_leaks(workspace):
    space = workspace()
    space.teacher(0)
    folder = space.teacher(1, seed=1)
    assert space.train(fold="all").record["teacher"] == open_model(folder).digest()
    assert space.train(fold=1).record["teacher"] == open_model(folder / "fold_1").digest()


def test_every_difference_is_named(workspace):
    space = workspace()
    other = make_setup(
        channels=2, spacing=[1, 1], labels={"background": 0, "liver": 1}, plans={"transpose_forward": [0, 2, 1]}
    )
    space.teacher(setup=other)
    with pytest.raises(DPUError, match=r"(?s)spacing.*normalisation.*transposition.*channels.*labels.*distill"):
        space.train()
    assert not list(space.results.glob("*DPU*/fold_0/*.pth"))
