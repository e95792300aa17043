"""Names, batches and the Python API."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import SimpleITK
from scans import IMAGE, names
from toys import cli, heart, load, read, save, toy_model

from nnunet_dpu.runtime import DPUError, Segmenter
from nnunet_dpu.runtime import spec as model_file

pytest_plugins = ["scans"]


def test_names_and_clutter(predict, tmp_path, expected):
    for name in ["patient01", "a_0000", "case_0001", "case_0002", "Müller [1] v1.2 (é)_0000"]:
        save(tmp_path / "in" / f"{name}.nii.gz", IMAGE)
    for name in ["._a_0000.nii.gz", ".DS_Store", "Thumbs.db", "notes.txt"]:
        (tmp_path / "in" / name).write_text("clutter")
    assert predict() == 0
    assert names(tmp_path / "out") == [
        f"{n}.nii.gz" for n in ["Müller [1] v1.2 (é)", "a", "case_0001", "case_0002", "patient01"]
    ]
    assert all(np.array_equal(load(file), expected) for file in (tmp_path / "out").iterdir())
    assert predict(source="in/a_0000.nii.gz", output="one") == 0
    assert names(tmp_path / "one") == ["a.nii.gz"]


def test_refusals_write_nothing(predict, tmp_path, capsys):
    assert predict() == 1
    assert "No scan" in capsys.readouterr().err
    before = save(tmp_path / "in/a.nii.gz", IMAGE).read_bytes()
    assert predict(output="in") == 1
    assert "would replace" in capsys.readouterr().err
    save(tmp_path / "in/A_0000.nii", IMAGE)
    assert predict() == 1
    assert "would both be" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert (tmp_path / "in/a.nii.gz").read_bytes() == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that takes any bytes")
def test_a_name_that_is_not_utf8_fails_alone(predict, tmp_path, capfd):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(IMAGE.T), tmp_path / "in/z.nrrd")
    shutil.copy(tmp_path / "in/z.nrrd", tmp_path / "in/caf\udce9.nrrd")
    assert predict() == 1
    assert "not UTF-8" in capfd.readouterr().err
    assert names(tmp_path / "out") == ["z.nrrd"]


def test_parts_and_skipping(predict, tmp_path, capsys):
    for name in "abcde":
        save(tmp_path / f"in/{name}.nii", IMAGE)
    assert predict("-num_parts", 2, "-part_id", 1) == 0
    assert names(tmp_path / "out") == ["b.nii", "d.nii"]
    assert predict("--skip-finished", "--timing", "--threads", 3) == 0
    printed = capsys.readouterr().out
    assert "Wrote 3 of 3" in printed
    assert "network" in printed
    assert predict("-num_parts", 2, "-part_id", 2) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs setrlimit")
def test_a_full_disk_leaves_no_partial_mask(model, predict, tmp_path):
    image = SimpleITK.ReadImage(save(tmp_path / "in/a.nii", IMAGE))
    for name in ("b.nrrd", "c.mha", "d.nii.gz"):
        SimpleITK.WriteImage(image, tmp_path / "in" / name)
    limited = "import resource as r, runpy; "
    limited += "r.setrlimit(r.RLIMIT_FSIZE, (450, 450)); runpy.run_module('nnunet_dpu', {}, '__main__')"
    run = subprocess.run(
        [sys.executable, "-B", "-c", limited, "predict", "-m", model, "-i", "in", "-o", "out"],
        cwd=tmp_path,
        capture_output=True,
    )
    assert (run.returncode, run.stderr.count(b"Failed: "), names(tmp_path / "out")) == (1, 4, [])
    assert predict("--skip-finished") == 0
    assert len(names(tmp_path / "out")) == 4


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_predict_needs_no_torch_socket_or_shared_memory(model, tmp_path):
    scan, trace = save(tmp_path / "a.nii.gz", IMAGE), tmp_path / "trace"
    command = [sys.executable, "-m", "nnunet_dpu", "predict", "-m", model, "-i", scan, "-o", tmp_path / "out"]
    subprocess.run(["strace", "-f", "-e", "trace=network,openat", "-o", trace, *command], check=True)
    calls = trace.read_text()
    assert "a.nii.gz" in calls
    assert not [word for word in ("socket(", "connect(", "/dev/shm", "/torch/", "/nnunetv2/") if word in calls]


def test_the_api_from_many_threads(model, tmp_path):
    segmenter, images = (
        Segmenter(model),
        [heart(seed, (30 + seed, 41, 3))[0].T.astype(np.float32) for seed in range(16)],
    )
    copies = [image.copy() for image in images]
    with ThreadPoolExecutor(8) as pool:
        masks = list(pool.map(lambda image: segmenter.segment_array(image, (8, 1.2, 1.4)), images))
    for image, copy, mask in zip(images, copies, masks):
        assert np.array_equal(image, copy)
        assert np.array_equal(mask, segmenter.segment_array(image, (8, 1.2, 1.4)))
    scan = save(tmp_path / "a.nii.gz", IMAGE)
    assert np.array_equal(segmenter.segment_file(scan, tmp_path / "b.nii.gz"), read(tmp_path / "b.nii.gz"))
    for output, message in [(scan, "would replace"), (tmp_path / "b.png", "must end in")]:
        with pytest.raises(DPUError, match=message):
            segmenter.segment_file(scan, output)
    with pytest.raises(DPUError, match="spacing"):
        segmenter.segment_array(images[0], (8, 0, 1))


def test_bad_model_files(model, tmp_path, monkeypatch, capsys):
    content = model.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT_VERSION", 99)
        newer = toy_model(tmp_path / "newer.onnx").read_bytes()
    flipped = content[:300] + bytes([content[300] ^ 1]) + content[301:]
    foreign = content.replace(b"nnunet-dpu model", b"some other model")
    for bad, message in [
        (content[:400], "truncated"),
        (flipped, "damaged"),
        (foreign, "not an nnunet-dpu"),
        (b"", "not an"),
        (newer, "Upgrade"),
    ]:
        (tmp_path / "m.onnx").write_bytes(bad)
        assert cli("info", tmp_path / "m.onnx") == 1
        assert message in capsys.readouterr().err
    assert cli("info", model, "--json") == 0
    assert json.loads(capsys.readouterr().out)["orientation"] == "LPS"


def test_cuda_is_never_swapped_for_the_cpu(model, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(DPUError, match="onnxruntime-gpu"):
        Segmenter(model, device="cuda")
