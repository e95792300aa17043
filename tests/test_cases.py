"""What makes a case among files and folders, and how a run over many of them ends."""

import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from PIL import Image
from toys import cli, heart, load, save

from nnunet_dpu.runtime.cases import find_cases

IMAGE = heart()[0]


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("content")


def scans(root, *names):
    touch(root, *names)
    for name in names:
        save(root / name, IMAGE)


def found(source, channels=1, **options):
    return [case.name for case in find_cases(source, channels, **options)]


def files_below(folder):
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def test_folders_are_mirrored(model, tmp_path, capsys):
    names = ["a.nii.gz", "p1/scan.nii", "p2/scan.nii", "sub-01/anat/sub-01_T1w.nii.gz"]
    scans(tmp_path / "in", *names, "derivatives/labels/sub-01_dseg.nii.gz")
    touch(tmp_path / "in", "dataset_description.json", "README", "participants.tsv")
    arguments = "predict", "-m", model, "-i", tmp_path / "in", "-o", tmp_path / "out", "--probabilities"
    assert cli(*arguments) == 0
    assert [name for name in files_below(tmp_path / "out") if ".nii" in name] == names
    assert np.array_equal(load(tmp_path / "out/a.nii.gz"), load(tmp_path / "out/p2/scan.nii"))
    assert capsys.readouterr().err.count("Left out") == 1
    (tmp_path / "out/p1/scan.npz").unlink()
    assert cli(*arguments, "--skip-finished") == 0
    assert "Wrote 1 of 1" in capsys.readouterr().out


def test_channels_are_matched_within_a_folder(tmp_path):
    touch(tmp_path, "p1/a_0000.nii", "p1/a_0001.nii", "p2/a_0001.nii")
    assert [(case.name, case.problem) for case in find_cases(tmp_path, 2)] == [
        ("p1/a", None),
        ("p2/a", "Channel 0000 is missing."),
    ]


def test_all_but_clutter_is_named(tmp_path, caplog):
    touch(tmp_path, "a.nii", "b.mhd", "b.raw", "notes.txt", "Thumbs.db", ".git/c.nii", "__MACOSX/d.nii", "p/Info.cfg")
    assert found(tmp_path) == ["a", "b"]
    assert not caplog.text
    unread = [*(f"patient{number}.zip" for number in range(20)), "e.tar.gz", "f.raw", "g.czi", "IM0001", "preview.png"]
    touch(tmp_path / "p", *unread)
    (tmp_path / "moved").symlink_to(tmp_path / "nowhere")
    assert found(tmp_path) == ["a", "b"]
    assert all(name in caplog.text for name in [*unread, "moved"])
    assert found(tmp_path, pictures=True) == ["a", "b", "p/preview"]


def test_pictures_alone_are_cases(tmp_path):
    for name in ("a.png", "b.tif"):
        Image.new("L", (4, 4)).save(tmp_path / name)
    assert found(tmp_path) == ["a", "b"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    touch(tmp_path, "in/a.nii", "elsewhere/b.nii")
    (tmp_path / "in/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "in")
    assert found(tmp_path / "in") == ["a", "link/b"]


def test_masks_inside_the_input_are_never_scans(model, tmp_path, capsys):
    scans(tmp_path, "a.nii", "p/a.nii")
    for output in ("masks", "masks", "p/other"):
        assert cli("predict", "-m", model, "-i", tmp_path, "-o", tmp_path / output) == 0
        assert "Wrote 2 of 2" in capsys.readouterr().out
    before = (tmp_path / "p/a.nii").read_bytes()
    assert cli("predict", "-m", model, "-i", tmp_path, "-o", tmp_path / "p") == 1
    assert "may be a scan" in capsys.readouterr().err
    assert (tmp_path / "p/a.nii").read_bytes() == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("stage", ["engine.Engine.__call__", "batch.np.savez_compressed"])
def test_ctrl_c_waits_for_no_case_and_leaves_no_part_of_one(model, tmp_path, stage):
    scans(tmp_path, "in/a.nii", "in/b.nii")
    program = f"""
        import os, signal, threading
        from nnunet_dpu.cli.main import main
        from nnunet_dpu.runtime import batch, engine

        def never_ends(first, *others, **options):
            if isinstance(first, os.PathLike):
                first.write_text("half")
            print(flush=True)
            threading.Event().wait()

        {stage} = never_ends
        signal.signal(signal.SIGINT, signal.default_int_handler)
        main()
    """
    arguments = "predict", "-m", model, "-i", tmp_path / "in", "-o", tmp_path / "out", "--probabilities", "--threads=1"
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(program), *arguments], stdout=subprocess.PIPE) as run:
        try:
            run.stdout.readline()
            run.send_signal(signal.SIGINT)
            assert run.wait(60) == 130
        finally:
            run.kill()
    assert not files_below(tmp_path / "out")
