import json
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import blosc2
import numpy as np
import pytest
from toys import CPU, SHORT, cli, heart, load, make_setup, save, toy_spec

from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import read_json, write_json
from nnunet_dpu.runtime import Segmenter
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.trained.dataset import RawDataset
from nnunet_dpu.trained.location import locate
from nnunet_dpu.trained.model import TrainedModel
from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFast, nnUNetTrainerDPUFastMAVKD
from nnunet_dpu.workflows import distill, environment, pseudo_labels
from nnunet_dpu.workflows.preprocessing import PreprocessedCases
from nnunet_dpu.workflows.sources import gather
from nnunet_dpu.workflows.trial import Trial


def test_unlabelled_scans_need_no_variables_and_a_rerun_resumes(workspace, tmp_path, monkeypatch, capsys):
    space = workspace()
    archive = shutil.make_archive(tmp_path / "teacher", "zip", space.teacher())
    for kind in ("raw", "preprocessed", "results"):
        monkeypatch.delenv(f"nnUNet_{kind}")
    (tmp_path / "settings.json").write_text(json.dumps(SHORT))
    command = [
        "distill",
        archive,
        "--images",
        space.raw / "imagesTr",
        "--settings",
        tmp_path / "settings.json",
        "-o",
        tmp_path / "m.onnx",
    ]
    scan = space.raw / "imagesTr/case4_0000.nii.gz"
    whole = scan.read_bytes()
    scan.write_bytes(whole[:-900])
    assert cli(*command) == 1
    assert "case4_0000.nii.gz is truncated" in capsys.readouterr().err
    scan.write_bytes(whole)
    with monkeypatch.context() as patch:
        patch.setattr(distill, "_export", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert cli(*command) == 130
    capsys.readouterr()
    assert cli(*command) == 0
    printed = capsys.readouterr().out
    assert "already finished" in printed
    assert "Agreement with Teacher" in printed
    assert read_json(tmp_path / "m.report.json")["measure"] == "agreement"
    assert cli(*command, "--budget", "1h") == 1
    assert "other budget" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "m.work")
    assert cli(*command) == 1
    assert "exists already" in capsys.readouterr().err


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
    (split,) = read_json(tmp_path / "m.work/preprocessed/Dataset001_Toy/splits_final.json")
    assert sorted(split["train"]) == ["case2", "case3", "case4", "case5", "new.frame0"]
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


def stored_labels(root, name):
    return blosc2.open(str(next(root.rglob(f"{name}_seg.b2nd"))), mode="r")[:]


def test_a_stored_case_follows_the_content_of_its_inputs(workspace, tmp_path):
    space = workspace()
    cases, case, file = PreprocessedCases(tmp_path / "work", space.setup), space.cases[0], tmp_path / "labels.nii"
    labeller = pseudo_labels.Labeller(
        TrainedModel.load(locate(space.teacher())), toy_spec(space.setup), CPU, mixed_precision=False
    )
    cases.add_unlabelled([case], labeller, 60)
    assert cases.stored(case) == ["case0.frame0"]
    for label in (1, 2):  # The files are of one size and one age.
        os.utime(save(file, np.uint8(label) * (heart()[1] > 0)), (0, 0))
        assert cases.stored(case, file) is None
        cases.add_labelled([case], {case.name: file}, space.raw)
        assert cases.stored(case, file) == ["case0"]
        assert stored_labels(tmp_path / "work", "case0").max() == label
    assert cases.stored(case) is None


def test_names_with_folders_are_labelled_in_the_asked_precision(workspace, tmp_path, monkeypatch):
    space, asked = workspace(), []
    cases = [Case(name, case.files) for name, case in zip(["a/b/c", "a/d/c", "x" * 200 + "/" + "y" * 200], space.cases)]
    monkeypatch.setattr("nnunet_dpu.workflows.sources.find_cases", lambda *_, **__: cases)
    autocast = pseudo_labels.autocast
    monkeypatch.setattr(pseudo_labels, "autocast", lambda d, enabled: asked.append(enabled) or autocast(d))
    job = distill.Job(
        teacher=space.teacher(),
        output=tmp_path / "m.onnx",
        images=tmp_path,
        settings=SHORT | {"mixed_precision": False},
    )
    facts, _ = distill.run_job(job)
    (split,) = read_json(tmp_path / "m.work/preprocessed/Dataset001_Toy/splits_final.json")
    assert len({*split["train"], *split["val"]}) == 3
    assert set(facts["models"][1]["case_dice"]) < {case.name for case in cases}
    assert set(asked) == {False}


def test_a_full_disk_is_not_blamed_on_a_scan(workspace, tmp_path, monkeypatch, capsys):
    def fail(*_, **__):
        raise RuntimeError("Error while creating the NDArray")

    space = workspace()
    command = ["distill", space.teacher(), "-o", tmp_path / "m.onnx"]
    monkeypatch.delenv("nnUNet_preprocessed")
    monkeypatch.setattr(blosc2, "asarray", fail)
    assert cli(*command) == 1
    assert "the disk or your quota seems full" in capsys.readouterr().err
    monkeypatch.setattr(environment.shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert cli(*command) == 1
    assert "m.work is full" in capsys.readouterr().err


def test_a_trial_keeps_the_leak_rule_and_returns_only_its_own_result(workspace, tmp_path, monkeypatch):
    def variant(epochs):
        return type("Mine", (nnUNetTrainerDPUFast,), {"defaults": {"network": "fast", "epochs": epochs}})

    space, folder = workspace(), tmp_path / "trial"
    space.teacher(0)
    teacher, loaded, opener = space.teacher(1, seed=1), [], TrainedModel.load
    monkeypatch.setattr(TrainedModel, "load", lambda where: loaded.append(list(where.checkpoints)) or opener(where))
    monkeypatch.setattr("nnunet_dpu.export.held_out.MAX_HELD_OUT", 1)
    trial = Trial(
        dataset=space.raw.name, configuration="2d", settings=SHORT, trainer=nnUNetTrainerDPUFastMAVKD, teacher=teacher
    )
    result = trial.run(folder)
    assert (loaded[0], result["leaked"], result["validation"]["cases"]) == (["0"], False, 2)
    assert trial.run(folder) == result
    monkeypatch.setattr(Trial, "_result", lambda *arguments: {"leaked": arguments[4] and arguments[4].leaked})
    assert replace(trial, teacher=teacher / "fold_1").run(tmp_path / "leaky")["leaked"]
    alone = replace(trial, teacher=None, trainer=variant(1))
    assert alone.run(tmp_path / "alone") == replace(alone, trainer=variant(1)).run(tmp_path / "alone")
    with pytest.raises(DPUError, match="trainer: was"):
        replace(alone, trainer=variant(2)).run(tmp_path / "alone")
    write_json(space.preprocessed / "nnUNetPlans.json", make_setup(batch_size=3).plans.plans)
    file = space.raw / "labelsTr/case0.nii.gz"
    save(file, load(file)[::-1])
    with pytest.raises(DPUError, match=r"(?s)plans: was.*cases: was"):
        trial.run(folder)


@pytest.mark.parametrize("budget", ["20", "-5m", "soon", "0s"])
def test_a_budget_needs_a_unit(budget, capsys):
    with pytest.raises(SystemExit):
        cli("distill", "teacher", "-o", "m.onnx", f"--budget={budget}")
    assert "not a duration" in capsys.readouterr().err
