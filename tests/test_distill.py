import json
import math
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import blosc2
import filelock
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from toys import CPU, LPS, SHORT, cli, heart, make_setup, save, toy_spec

from nnunet_dpu.distillation.examiner import Examiner
from nnunet_dpu.distillation.teacher import Teacher
from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import read_json
from nnunet_dpu.runtime import Segmenter
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.trained.checkpoint import load_checkpoint
from nnunet_dpu.trained.dataset import RawDataset
from nnunet_dpu.trained.location import locate
from nnunet_dpu.workflows import distill, environment
from nnunet_dpu.workflows.distill import estimates
from nnunet_dpu.workflows.distill.budget import Budget
from nnunet_dpu.workflows.distill.judging import advice
from nnunet_dpu.workflows.distill.orientation import check_orientation
from nnunet_dpu.workflows.distill.preprocessing import PreprocessedCases
from nnunet_dpu.workflows.distill.rounds import Round, Rounds
from nnunet_dpu.workflows.distill.sources import gather


@pytest.fixture
def short(tmp_path):
    (tmp_path / "settings.json").write_text(json.dumps(SHORT))
    return ["--settings", tmp_path / "settings.json", "-o", tmp_path / "m.onnx"]


def without_variables(monkeypatch):
    for kind in ("raw", "preprocessed", "results"):
        monkeypatch.delenv(f"nnUNet_{kind}")


def test_unlabelled_scans_need_no_variables_and_a_rerun_resumes(
    workspace, tmp_path, monkeypatch, capsys, short, until_export
):
    space = workspace()
    archive = shutil.make_archive(tmp_path / "teacher", "zip", space.teacher())
    without_variables(monkeypatch)
    scans = shutil.copytree(space.raw / "imagesTr", tmp_path / "scans/a/b").parents[1]
    command, scan = [archive, "--images", scans, *short], scans / "a/b/case4_0000.nii.gz"
    whole = scan.read_bytes()
    scan.write_bytes(whole[:-900])
    assert cli("distill", *command) == 1
    assert "case4_0000.nii.gz is truncated" in capsys.readouterr().err
    scan.write_bytes(whole)
    until_export(*command)
    capsys.readouterr()
    monkeypatch.setattr(Teacher, "__call__", None)  # The report rests on the stored answers.
    assert cli("distill", *command, "--check", "--tolerance", 2) == 3
    printed, facts = capsys.readouterr().out, read_json(tmp_path / "m.report.json")
    assert all(text in printed for text in ("already finished", "Agreement with Teacher", "would help most"))
    assert (facts["measure"], facts["tolerance"]) == ("agreement", 2)
    assert "assumed to have been trained on LPS" in (tmp_path / "m.report.html").read_text()
    log = (tmp_path / "m.work/distill.log").read_text()
    assert "from 5 cases, with 1 held out" in log
    assert all(text in log for text in ("islands in 5 cases", "The teacher's pass 1", "Epoch 1", "Exporting"))
    until_export(*command)  # It may replace what it wrote, and nothing else.
    (tmp_path / "m.onnx").write_text("mine")
    assert cli("distill", *command) == 1
    assert "this job did not write it" in capsys.readouterr().err


def test_a_budget_is_kept_with_the_shipped_defaults_and_a_larger_one_goes_on(
    workspace, tmp_path, monkeypatch, capsys, until_export
):
    space = workspace()
    command = [
        space.train(
            "DPU", width=8, strided_stem=False, epochs=1, iterations_per_epoch=150, learning_rate=0.02
        ).output_folder
    ]
    command += ["--images", space.raw / "imagesTr", "-o", tmp_path / "m.onnx", "--budget"]
    assert cli("distill", *command, "2s") == 1
    assert "--budget 1m or more" in capsys.readouterr().err
    # The clock runs thirty times too fast, except for what it measures ahead.
    start, real = time.monotonic(), time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: start + 30 * (real() - start))
    monkeypatch.setattr(Examiner, "seconds_a_window", lambda _: 0.01)
    monkeypatch.setattr(estimates, "_student_seconds_a_voxel", lambda _: 1e-6)
    first, first_steps = until_export(*command, "4m")
    monkeypatch.setattr(Teacher, "__call__", lambda *_: pytest.fail("asked again"))
    monkeypatch.setattr(Examiner, "answer", None)
    assert until_export(*command, "3m")[0].digest() == first.digest()
    assert until_export(*command, "5m")[1] > first_steps
    rounds = read_json(next(tmp_path.glob("m.work/students/*/rounds.json")))
    records = [load_checkpoint(file, file)["dpu"] for file in sorted(tmp_path.glob("m.work/**/checkpoint_final.pth"))]
    for budget, settled, record in zip([4, 5], rounds, records, strict=True):
        assert settled["minutes"] <= record["seconds"] / 60 < budget + 1
        assert settled["minutes"] < budget
        assert list(record["terms"][0]) == ["supervised", "kd", "avkd"]
    assert records[1]["terms"][0]["supervised"] < records[0]["terms"][0]["supervised"]


def test_a_smaller_budget_replaces_only_an_unfinished_round(tmp_path):
    rounds = Rounds(tmp_path)
    rounds.begin(Round(budget=600, minutes=500, training=[], judged=[]))
    assert [rounds.covers(budget) for budget in (5, 600, None)] == [False, True, False]
    (fold := tmp_path / "dataset/model/fold_0").mkdir(parents=True)
    (fold / "checkpoint_final.pth").touch()
    assert [rounds.covers(budget) for budget in (5, 600, 700)] == [True, True, False]


def test_corrected_labels_give_a_new_student_and_the_old_ones_the_old(workspace, tmp_path, short, until_export):
    space = workspace()
    command, file = [space.teacher(), *short], space.raw / "labelsTr/case3.nii.gz"
    before, first = file.read_bytes(), until_export(*command)[0].digest()
    assert until_export(*command, "--images", space.raw / "imagesTr")[0].digest() != first
    os.utime(save(file, heart(3)[1][::-1]), (0, 0))
    assert until_export(*command)[0].digest() != first
    file.write_bytes(before)
    assert until_export(*command)[0].digest() == first


def test_one_job_at_a_time(workspace, tmp_path, short, capsys):
    (tmp_path / "m.work").mkdir()
    with filelock.FileLock(tmp_path / "m.work/lock"):
        assert cli("distill", workspace().teacher(), *short) == 1
    assert "Another distill is running" in capsys.readouterr().err


def test_two_ranks_share_the_teachers_pass_and_train_together(workspace, tmp_path, short):
    space = workspace()
    command = ["-m", "nnunet_dpu", "distill", space.teacher(), "--images", space.raw / "imagesTr", *short]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    run = subprocess.run([*torchrun, *command, "--device", "cpu"], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("pass 1: case 1 of 3") == run.stdout.count("The world size is 2") == 2
    assert run.stdout.count("Agreement with Teacher") == 1
    assert len(list(tmp_path.glob("m.work/dpu_answers/*/*"))) == 6


def test_labelled_and_unlabelled_together(workspace, tmp_path):
    space = workspace()
    images = shutil.copytree(space.raw / "imagesTr", tmp_path / "more")
    (images / "case0_0000.nii.gz").rename(images / "validation_scan_renamed.nii.gz")
    save(images / "new.nii.gz", heart(9)[0])
    facts, page = distill.run_job(
        distill.Job(
            teacher=space.teacher("all"), output=tmp_path / "m.onnx", images=images, dataset=space.raw, settings=SHORT
        )
    )
    (split,) = read_json(tmp_path / "m.work/cases/Dataset001_Toy/splits_final.json")
    assert sorted(split["train"]) == ["case2", "case3", "case4", "case5", "new"]
    assert sorted(facts["models"][1]["case_dice"]) == sorted(split["val"]) == ["case0", "case1"]
    assert facts["measure"] == "dice"
    assert "leaked" in page.read_text()
    known = Segmenter(tmp_path / "m.onnx").spec.trained_on
    assert (known["cases"], known["extent"][0], list(known["volumes"])) == (7, [40, 40], ["RV", "MYO", "LV"])


def test_unlisted_labels_are_refused(workspace, tmp_path, capsys):
    space = workspace()
    save(space.raw / "labelsTr/case3.nii.gz", np.uint8(255) * (heart()[1] > 0))
    assert cli("distill", space.teacher(), "-o", tmp_path / "m.onnx") == 1
    assert "case3: It holds the label 255" in capsys.readouterr().err


def test_only_folds_that_saw_no_validation_case_teach(workspace):
    space = workspace()
    space.teacher(0)
    teacher = locate(space.teacher(1))
    assert list(gather(teacher, space.setup, RawDataset.find(space.setup), None).teacher.checkpoints) == ["0"]
    assert list(gather(teacher, space.setup, None, space.raw / "imagesTr").teacher.checkpoints) == ["0", "1"]
    renamed = shutil.copytree(space.raw, space.root / "mine")
    shutil.copy(space.preprocessed / "splits_final.json", renamed)
    assert list(gather(teacher, space.setup, RawDataset.find(space.setup, renamed), None).teacher.checkpoints) == ["0"]
    with pytest.raises(DPUError, match="--images"):
        gather(teacher, space.setup, None, None)


@pytest.mark.parametrize("options", [{}, {"dimensions": 3, "spacing": [3, 2, 1.1]}])
def test_a_labelled_case_is_stored_as_nnunet_would_however_it_lies(tmp_path, options):
    setup, (image, labels) = make_setup(**options), heart()
    files = [save(tmp_path / name, voxels) for name, voxels in {"a.nii": image, "b.nii": labels}.items()]
    expected = DefaultPreprocessor(False).run_case(
        [files[0]], files[1], setup.plans, setup.configuration, setup.dataset
    )
    flipped = LPS * [-1, 1, 1, 1]
    flipped[0, 3] = -1.5 * (len(image) - 1)
    cases = PreprocessedCases(tmp_path / "work", setup, toy_spec(setup))
    assert cases.add(Case("a", [save(tmp_path / "c.nii", image[::-1], flipped)]), files[1]) == {"a": 0}
    np.testing.assert_allclose(cases.read("a"), expected[0], atol=1e-4)
    assert (cases.read("a_seg") == expected[1]).mean() > 0.998


class Upright(torch.nn.Module):
    """Sure of what it finds only where the image gets brighter along the rows."""

    def forward(self, x):
        slope = (x[:, :, 16:].mean((2, 3), keepdim=True) - x[:, :, :16].mean((2, 3), keepdim=True)).expand_as(x)
        return torch.cat([0 * x, 0.5 + 8 * (slope > 0), 0 * x - 9, 0 * x - 9], 1)


def test_a_wrong_orientation_is_noticed_unless_the_teacher_cannot_tell(tmp_path):
    setup = make_setup()
    cases = [Case("a", [save(tmp_path / "a.nii", np.indices((34, 34, 2))[1] + 1.0)])]
    examiner, spec = Examiner(Upright(), setup, CPU, mixed_precision=False), toy_spec(setup, mirror_axes=[])
    check_orientation(examiner, spec, cases)
    with pytest.raises(DPUError, match=r"as yours do \(RAS\).*--orientation LPS"):
        check_orientation(examiner, replace(spec, orientation="RAS"), cases)
    check_orientation(None, replace(spec, orientation="RAS", mirror_axes=[0, 1]), cases)


@given(
    st.floats(1, 1e5),
    st.floats(0.01, 300),
    st.floats(0.01, 30),
    st.floats(0.01, 3),
    st.integers(1, 5000),
    st.integers(1, 300),
)
def test_a_budget_that_is_accepted_is_enough(seconds, teacher, student, step, training, held_out):
    costs = {"teacher_case": teacher, "student_case": student, "step": step, "training": training, "held_out": held_out}
    budget = Budget(seconds=seconds, spent=8, teacher_share=0.3, **costs)
    try:
        budget.require_enough()
    except DPUError as error:
        budget = replace(budget, seconds=60 * int(str(error).rpartition("--budget ")[2].partition("m")[0]))
        budget.require_enough()
    assert min(held_out, 5) <= budget.judged <= held_out
    spent = budget.spent + budget.essential * teacher
    assert budget.for_training(spent) > budget.seconds / 4
    assert spent + budget.for_training(spent) + budget.closing <= 1.15 * budget.seconds
    assert replace(budget, seconds=math.inf).judged == min(held_out, 40)


@pytest.mark.parametrize(
    ("training", "held_out", "steps", "unused", "remedy"),
    [
        (95, 85, 500, 0, "More scans"),
        (95, 85, 500, 8, "More time"),
        (71, 70, 500, 0, "More time"),
        (86, 85, 50_000, 0, "A wider"),
    ],
)
def test_advice_after_a_fail(training, held_out, steps, unused, remedy):
    assert advice(training, held_out, steps, unused).startswith(remedy)


def test_a_full_disk_is_not_blamed_on_a_scan(workspace, tmp_path, monkeypatch, capsys):
    def fail(*_, **__):
        raise OSError(28, "No space left on device")

    command = ["distill", workspace().teacher(), "-o", tmp_path / "m.onnx"]
    monkeypatch.setattr(blosc2, "asarray", fail)
    assert cli(*command) == 1
    assert "No space left" in (printed := capsys.readouterr().err)
    assert "damaged" not in printed
    monkeypatch.setattr(environment.shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert cli(*command) == 1
    assert "m.work is full" in capsys.readouterr().err


@pytest.mark.parametrize("budget", ["20", "-5m", "soon", "0s"])
def test_a_budget_needs_a_unit(budget, capsys):
    with pytest.raises(SystemExit):
        cli("distill", "teacher", "-o", "m.onnx", f"--budget={budget}")
    assert "not a duration" in capsys.readouterr().err
