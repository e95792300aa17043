import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from toys import CPU, DATASET, cli, make_setup

from nnunet_dpu.distillation.methods import METHODS
from nnunet_dpu.distillation.teacher import Teacher
from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import read_json
from nnunet_dpu.losses.supervised import Dice
from nnunet_dpu.trained.checkpoint import load_checkpoint
from nnunet_dpu.trainers import ranks, variants
from nnunet_dpu.trainers.settings import read_settings


def checkpoint_of(trainer, kind="final"):
    return load_checkpoint(Path(trainer.output_folder, f"checkpoint_{kind}.pth"), kind)


def interrupted(space, steps=4, **settings):
    trainer = space.trainer(checkpoint_minutes=1e-9, **settings)
    save = trainer.save_checkpoint

    def save_then_die(name):
        save(name)
        if trainer.schedule.step == steps:
            raise KeyboardInterrupt

    trainer.save_checkpoint = save_then_die
    with pytest.raises(KeyboardInterrupt):
        trainer.run_training()
    return trainer


def resumed(space, **settings):
    trainer = space.trainer(**settings)
    maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
    trainer.run_training()
    return trainer


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"epochs": 0}, "epochs.*greater than 0"),
        ({"epochs": True}, "epochs"),
        ({"dice": {"square": True}}, "'squared'"),
        ([], "object"),
        ({"fade": False}, "no longer exists"),
    ],
)
def test_bad_settings(block, message):
    with pytest.raises(DPUError, match=message):
        read_settings(block, {})


def test_the_block_overrides_the_preset():
    settings = read_settings({"preset": "paper", "epochs": 7, "dice": {"weights": [1, 2]}}, {"network": "fast"})
    assert (settings.epochs, settings.learning_rate, settings.network, list(settings.dice.weights)) == (
        7,
        1e-5,
        "fast",
        [1, 2],
    )


@pytest.mark.parametrize(
    ("trainer", "options", "message"),
    [
        ("MobileNetV2", {"dimensions": 3}, "2D network"),
        ("ESPNet", {"dimensions": 3}, "2D network"),
        ("DPU", {"previous_stage": "3d_lowres"}, "Use 3d_fullres"),
        ("DPU", {"dpu": {"dice": {"weights": [1, 2]}}}, "Expected 3 numbers"),
        ("DPU", {"dpu": {"method": "mavk"}}, "'mavkd'"),
    ],
)
def test_refusals_at_start_up(trainer, options, message):
    setup = make_setup(**options)
    with pytest.raises(DPUError, match=message):
        getattr(variants, f"nnUNetTrainer{trainer}")(setup.plans.plans, setup.configuration_name, 0, setup.dataset, CPU)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_its_own_parameters_and_not_the_teacher(workspace, method):
    space = workspace()
    space.teacher()
    trainer = space.trainer(method=method, teacher_interval=2)
    trainer.on_train_start()
    parts = [*trainer.stepper.objective.teacher._networks, trainer.stepper.objective.method]
    before = [[parameter.clone() for parameter in part.parameters()] for part in parts]
    trainer._run_epoch()
    same = [[torch.equal(*pair) for pair in zip(old, part.parameters())] for old, part in zip(before, parts)]
    assert all(same[0])
    assert not any(same[1])
    terms = trainer.record["terms"][0]
    assert len(terms) > 1
    assert all(np.isfinite(value) and (value > 0 or name == "supervised") for name, value in terms.items())


def test_resuming_mid_epoch_gives_the_uninterrupted_result(workspace, tmp_path, monkeypatch):
    space = workspace()
    teacher = space.teacher()
    whole = space.train()
    expected = checkpoint_of(whole)
    log = Path(whole.log_file).read_text()
    assert all(word in log for word in ("supervised", " kd ", "avkd", "remaining"))
    assert Path(whole.output_folder, "loss_terms.png").exists()
    assert expected["network_weights"].keys() == whole.student.state_dict().keys()
    Path(whole.output_folder_base).rename(tmp_path / "whole")
    interrupted(space)
    with pytest.raises(DPUError, match="Add --c"):
        space.train()
    with pytest.raises(DPUError, match="widths: was"):
        resumed(space, width=12)
    monkeypatch.setenv("nnUNet_dpu_teacher", str(teacher.rename(tmp_path / "moved")))
    found = checkpoint_of(resumed(space))
    torch.testing.assert_close(found["network_weights"], expected["network_weights"], atol=0, rtol=0)
    torch.testing.assert_close(found["dpu"]["method_state"], expected["dpu"]["method_state"], atol=0, rtol=0)


def test_a_training_under_a_live_ensemble_resumes_on_stored_answers(workspace):
    space = workspace()
    space.teacher(0), space.teacher(1, seed=1)
    live = interrupted(space, fold="all", teacher_interval=1)
    trainer = resumed(space, fold="all")
    assert [each.stepper.objective.method.projections[0].out_features for each in (live, trainer)] == [16, 8]
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {0, 2, 6}


def test_a_changed_teacher_stops_a_resume(workspace):
    space = workspace()
    space.teacher()
    interrupted(space)
    space.teacher(seed=1)
    with pytest.raises(DPUError, match="teacher has changed"):
        resumed(space)


def test_finished_models_and_other_folds_are_safe(workspace):
    space = workspace()
    folder = Path(space.train("DPUFast").output_folder_base)
    before = {file: file.read_bytes() for file in (folder / "plans.json", folder / "fold_0/checkpoint_final.pth")}
    with pytest.raises(DPUError, match="finished model"):
        space.train("DPUFast")
    with pytest.raises(DPUError, match="would break fold_0"):
        space.train("DPUFast", fold=1, width=12)
    resumed(space, name="DPUFast", epochs=9)
    assert all(file.read_bytes() == content for file, content in before.items())


def test_a_full_disk_keeps_the_last_checkpoint(workspace, monkeypatch):
    space = workspace()
    trainer = interrupted(space, name="DPUFast")

    def full(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(DPUError, match="No space left"):
        patch.setattr(Path, "write_bytes", full)
        resumed(space, name="DPUFast")
    assert checkpoint_of(trainer, "latest")["dpu"]["step"] == 4
    assert checkpoint_of(resumed(space, name="DPUFast"))["dpu"]["step"] == 6


def test_a_loss_that_stays_non_finite_names_its_term(workspace):
    space = workspace()
    path = space.teacher() / "fold_0/checkpoint_final.pth"
    checkpoint = load_checkpoint(path, path)
    checkpoint["network_weights"]["decoder.seg_layers.2.bias"][:] = torch.nan
    torch.save(checkpoint, path)
    with pytest.raises(DPUError, match="kd has not been finite"):
        space.train(iterations_per_epoch=100, teacher_interval=2)
    with pytest.raises(DPUError, match="teacher's logits are not finite"):
        space.train("DPUMAVKD")


def test_pretrained_weights(workspace):
    space = workspace()
    source, trainer = space.train("DPUFast"), space.trainer("DPUFast", fold=1, seed=5)
    maybe_load_checkpoint(trainer, False, False, f"{source.output_folder}/checkpoint_final.pth")
    trainer.on_train_start()
    torch.testing.assert_close(trainer.student.encoder.state_dict(), source.student.encoder.state_dict())


def train_one_rank(rank, space, port):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    trainer = space.train(network="dpu", batch_size=4, minutes=0.02)
    torch.manual_seed(0)
    probabilities, masks = torch.rand(2, 2, 9, requires_grad=True), torch.rand(2, 2, 9) > 0.5
    shared, whole = (
        Dice(batch=True).score(probabilities[[rank]], masks[[rank]], ranks.total),
        Dice(batch=True).score(probabilities, masks),
    )
    gradients = [torch.autograd.grad(score, probabilities)[0][rank] for score in (shared, whole)]
    torch.testing.assert_close([shared, gradients[0] / 2], [whole, gradients[1]])  # DDP averages over the ranks.
    state = [list(trainer.student.parameters()), trainer.stepper.objective.method.state_dict(), trainer.schedule.step]
    torch.save(state, space.root / f"rank{rank}.pt")
    torch.distributed.destroy_process_group()


def test_two_ranks_stay_in_step(workspace, tmp_path, monkeypatch):
    space = workspace()
    wider = space.train("DPU", width=20, epochs=1)  # Each rank prunes it on batches of its own.
    monkeypatch.setenv("nnUNet_dpu_teacher", wider.output_folder)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(train_one_rank, (space, port), nprocs=2)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert first[1]
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_the_users_own_trainer_folders_are_kept():
    show = [sys.executable, "-c", "import os; print(os.environ['nnUNet_extTrainer'])"]
    found = (
        subprocess.check_output(show, env=os.environ | {"nnUNet_extTrainer": "mine"}, text=True)
        .strip()
        .split(os.pathsep)
    )
    assert [Path(entry).name for entry in found] == ["mine", "_discovery"]


def test_nnunets_own_commands(workspace, tmp_path, monkeypatch, capsys):
    """Train with a leaking teacher, delete it, then validate, pick, ensemble, postprocess, zip and predict."""
    from nnunetv2.ensembling.ensemble import ensemble_folders
    from nnunetv2.evaluation.find_best_configuration import find_best_configuration
    from nnunetv2.model_sharing.model_export import export_pretrained_model
    from nnunetv2.model_sharing.model_import import install_model_from_zip_file

    def stock(command, *arguments):
        subprocess.run(
            [
                Path(sys.executable).with_name(f"nnUNetv2_{command}"),
                *map(str, arguments),
                "-tr",
                name,
                "-device",
                "cpu",
            ],
            check=True,
        )

    space, name = workspace(), "nnUNetTrainerDPUMAVKD"
    teacher = space.teacher(fold="all").rename(tmp_path / "teacher")
    monkeypatch.setenv("nnUNet_dpu_teacher", str(teacher))
    monkeypatch.setenv("nnUNet_def_n_proc", "1")
    space.train("DPUMAVKD")
    teacher.rename(tmp_path / "gone")
    stock("train", 1, "2d", 0, "--val", "--npz")
    folder = space.results / f"{name}__nnUNetPlans__2d"
    assert "LEAKED" in read_json(folder / "fold_0/validation/summary.json")["leaked"]
    best = find_best_configuration(
        1, [{"plans": "nnUNetPlans", "configuration": "2d", "trainer": name}], False, 1, True, (0,)
    )
    assert Path(best["best_model_or_ensemble"]["postprocessing_file"]).exists()
    export_pretrained_model(1, str(tmp_path / "model.zip"), ["2d"], name, folds=(0,))
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "elsewhere"))
    install_model_from_zip_file(str(tmp_path / "model.zip"))
    stock(
        "predict",
        "-i",
        space.raw / "imagesTr",
        "-o",
        tmp_path / "masks",
        "-d",
        DATASET,
        "-c",
        "2d",
        "-f",
        0,
        "-npp",
        0,
        "-nps",
        0,
        "--save_probabilities",
    )
    ensemble_folders([str(tmp_path / "masks")] * 2, str(tmp_path / "ensemble"), num_processes=1)
    assert len(list((tmp_path / "ensemble").glob("*.nii.gz"))) == 6
    assert cli("export", tmp_path / "model.zip", "-o", tmp_path / "m.onnx", "--precision", "fp32") == 0
    assert "leaked" in capsys.readouterr().out


def test_only_a_dpu_teacher_is_asked_about_crops(workspace, monkeypatch):
    space, asked = workspace(), []
    answer = Teacher.__call__
    monkeypatch.setattr(Teacher, "__call__", lambda self, x, sizes: asked.append(x.shape[2]) or answer(self, x, sizes))
    space.teacher()
    first = space.train(crop_share=1.0, teacher_interval=2)
    assert set(asked[1:]) == {32}
    asked.clear()
    monkeypatch.setenv("nnUNet_dpu_teacher", first.output_folder)
    space.train("DPUMAVKD", crop_share=1.0, teacher_interval=2)
    assert set(asked[1:]) == {16}


def test_the_papers_preset_trains_under_a_live_teacher(workspace):
    space = workspace()
    space.teacher()
    trainer = space.train("DPUMAVKD", preset="paper", strided_stem=False, batch_size=2, epochs=1)
    assert (trainer.student_plan.patch, type(trainer.optimizer)) == ([224, 224], torch.optim.Adam)
    assert trainer.record["step"] == 3
    (terms,) = trainer.record["terms"]
    assert list(terms) == ["supervised", "kd", "avkd"]
    assert np.isfinite(list(terms.values())).all()
    assert not (space.results / "dpu_answers").exists()
