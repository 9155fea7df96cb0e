"""The CUDA backend. Most tests run twice: against a strict stand-in on the host, and on a GPU if there is one."""

import importlib
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fdg_kernels
import fdgcli.augment
from benchmarks import gpu
from benchmarks.harness import Options
from fdg_kernels import LEVELS, radius, reference, tensors, torch_ops
from fdg_kernels.distortions import Distortions
from fdgcli.augment import engines

from ..stand_ins import cupy_on_host
from ..support import ROOT, error, photos, stored
from .test_distortions import SHAPES, by_torchvision

SOURCE = "".join((ROOT / "kernels" / "fdg_kernels" / name).read_text() for name in ("cuda.cu", "inputs.cu"))


def forget_backend():
    for package, name in ((fdg_kernels, "cuda"), (fdg_kernels, "fused"), (fdgcli.augment, "cuda_transfer")):
        sys.modules.pop(f"{package.__name__}.{name}", None)
        vars(package).pop(name, None)


@pytest.fixture
def stand_in(monkeypatch):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    state = SimpleNamespace(fft_shapes=[], free_bytes=[2**24])
    for name, module in cupy_on_host.modules(state.fft_shapes, state.free_bytes).items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(engines, "cuda_obstacle", lambda gpu=0: None)
    forget_backend()
    yield state
    forget_backend()


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def cupy(request):
    if request.param == "host":
        request.getfixturevalue("stand_in")
    return importlib.import_module("cupy")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvrtc_compiles_every_kernel(architecture):
    nvrtc = pytest.importorskip("cupy.cuda").nvrtc
    program = nvrtc.createProgram(SOURCE, "cuda.cu", [], [])
    nvrtc.compileProgram(program, [f"--gpu-architecture={architecture}"])
    binary, names = nvrtc.getCUBIN(program), cupy_on_host.signatures(SOURCE)
    assert nvrtc.getProgramLog(program).strip("\0 \n") == ""
    assert len(names) == 9 and all(f".text.{name}".encode() in binary for name in names)


@pytest.mark.parametrize("size", [(224, 224), (32, 32), (101, 45), (150, 3)])
def test_kernels_match_the_reference(cupy, size):
    cuda, images = importlib.import_module("fdg_kernels.cuda"), photos(*size, 3)
    on_device = cupy.asarray(images)
    for round_radius in (True, False):
        expected = reference.highpass(images, LEVELS, round_radius=round_radius)
        radii = tuple(radius(level, size[0], round_radius) for level in LEVELS)
        assert error(cuda.highpass(on_device, radii).get(), expected).max() <= 1
    found = fdg_kernels.highpass(on_device[::-1], [4])
    assert isinstance(found, cupy.ndarray) and error(found.get(), reference.highpass(images[::-1], [4])).max() <= 1
    for kernel_size in (7, 63):
        expected = reference.gaussian_highpass(images, kernel_size)
        assert error(fdg_kernels.gaussian_highpass(on_device, kernel_size).get(), expected).max() <= 1
    alpha, beta = [0.6, 0.8, 1.0], [0.7, 1.0, 0.6]
    expected = reference.scale_spectrum(images, alpha, beta)
    assert error(fdg_kernels.scale_spectrum(on_device, alpha, beta).get(), expected).mean() < 0.05


@pytest.fixture
def fused(cupy, monkeypatch):
    """The module, and the device whose tensors it takes."""
    monkeypatch.setattr(tensors, "_fused", {})
    device = torch.device("cpu" if cupy.ndarray is cupy_on_host.ndarray else "cuda:0")
    return importlib.import_module("fdg_kernels.fused"), device


@pytest.mark.parametrize(("stored_size", "size", "channels"), SHAPES)
@pytest.mark.parametrize("jitter", [0, 0.4])
def test_fused_inputs_match_torchvision(fused, stored_size, size, channels, jitter):
    (kernels, device), images = fused, photos(stored_size, stored_size, 24)[..., :channels].copy()
    drawn = Distortions.draw(
        np.random.default_rng(0), 24, stored_size, min_area=0.5, flip=True, jitter=jitter, greyscale=0.2
    )
    out = torch.full((25, size, size, 3), torch.nan, device=device)
    kernels.network_inputs(torch.from_numpy(images).to(device), drawn, out[:24])
    expected = torch.stack([by_torchvision(image, drawn, n, size) for n, image in enumerate(images)])
    assert error(out[:24].cpu().permute(0, 3, 1, 2), expected).max() < 2e-3 and out[24].isnan().all()


@pytest.mark.parametrize("size", [(224, 224), (32, 32), (101, 45)])
def test_fused_spectra_match_the_reference(fused, size):
    (kernels, device), images = fused, photos(*size, 3)
    radii, alpha, beta = np.array([[0, 2.5, 6], [0.6, 0.8, 1], [0.7, 1, 0.6]], np.float32)
    on_device = torch.from_numpy(images).to(device)
    scaled = kernels.scale_spectrum(on_device, alpha, beta).cpu()
    assert error(scaled, reference.scale_spectrum(images, alpha, beta)).mean() < 0.05
    signed = kernels.signed_two_step(on_device, radii, alpha, beta).cpu()
    assert error(signed, torch_ops.signed_two_step(torch.from_numpy(images), radii, alpha, beta)).mean() < 0.05


def test_the_fused_kernels_are_used_only_where_they_agree(fused, monkeypatch):
    kernels, device = fused
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "MID_GREY", 127)
        assert "in the printed filter" in tensors.fuse(device)
        patch.setattr(kernels, "scale_spectrum", lambda *_: 1 / 0)
        assert tensors.fuse(device) == "ZeroDivisionError: division by zero" and not tensors._fused
    assert tensors.fuse(device) is None and tensors._fused == {device: kernels}


def test_the_benchmarks_that_need_cupy_run_through(stand_in, monkeypatch, tmp_path):
    monkeypatch.setattr(tensors, "_fused", {})
    options = Options(tmp_path, None, rehearses=True)
    outcomes = gpu.gpu_filters(options) + gpu.gpu_inputs(options)
    assert [outcome.goal for outcome in outcomes] == [3, None, 1.1]


def test_a_batch_is_cut_to_the_free_memory_and_padded_to_few_plans(stand_in):
    images, alpha = photos(24, 24, 55), np.linspace(0.6, 1, 55)
    stand_in.free_bytes[0] = 2 * 96 * 24 * 24 * 40
    on_device = cupy_on_host.asarray(images)
    assert (
        error(fdg_kernels.scale_spectrum(on_device, alpha, 0.8), reference.scale_spectrum(images, alpha, 0.8)).mean()
        < 0.05
    )
    assert stand_in.fft_shapes == [(96, 24, 24)] * 2
    assert error(fdg_kernels.highpass(on_device, [5]), reference.highpass(images, [5])).max() <= 1
    assert error(fdg_kernels.gaussian_highpass(on_device, 5), reference.gaussian_highpass(images, 5)).max() <= 1


def test_the_stand_in_refuses_wrong_arguments(stand_in):
    launch = cupy_on_host.RawModule(SOURCE).get_function("to_planes")
    images, planes = cupy_on_host.empty((1, 4, 4, 3), np.uint8), cupy_on_host.empty((3, 4, 4), np.float32)
    count = area = np.int32(16)
    for arguments in (
        (16, images, planes, area),
        (count, images, planes.astype(np.float64), area),
        (count, images[:, ::-1], planes, area),
        (count, np.array(images), planes, area),
        (count, images, cupy_on_host.empty((2, 4, 4), np.float32), area),
    ):
        with pytest.raises(AssertionError):
            launch((1,), (32,), arguments)


def test_augment_with_cupy_behind_the_cpu_decoder(cupy, fdg, shapes, workspace):
    for backend in ("cpu", "cuda"):
        options = ("--size", 100, "--views", "gaussian-21,canny", "--decoder", "cpu", "--backend", backend)
        outcome = fdg("augment", shapes, "--name", backend, *options)
    assert outcome["backend"] == "cuda"
    for array in outcome["arrays"]:
        on_cpu, on_gpu = (stored(workspace / "shards" / name, array) for name in ("cpu", "cuda"))
        assert len(on_cpu) == 90 and max(error(on_gpu[path], image).max() for path, image in on_cpu.items()) <= 1


def test_dalis_output_reaches_cupy_without_a_copy(cupy, shapes, monkeypatch):
    pytest.importorskip("nvidia.dali")
    from fdgcli.augment import cuda_transfer, dali

    if cupy.ndarray is cupy_on_host.ndarray:
        build = dali.build_pipeline
        monkeypatch.setattr(dali, "build_pipeline", lambda size, workers, *_: build(size, workers, "cpu", None))
    made, from_dlpack = [], cupy.from_dlpack
    monkeypatch.setattr(cupy, "from_dlpack", lambda tensor: made.append(from_dlpack(tensor)) or made[-1])
    paths, decoder = sorted(shapes.rglob("*.png")), dali.DaliDecoder(32, 2, on_gpu=True)
    first = decoder(paths[:7]).images
    decoder(paths[50:57])
    assert cuda_transfer.to_device(first) is made[0]
    assert error(first.get(), engines.CpuDecoder(32, 1)(paths[:7]).images).mean() < 0.5


def test_cuda_is_refused_where_it_cannot_run(fdg, shapes, monkeypatch):
    monkeypatch.setattr(engines, "cuda_obstacle", lambda gpu=0: "CuPy is not installed")
    assert '".[cuda13]"' in fdg.fails("augment", shapes, "--backend", "cuda")
    assert fdg("augment", shapes, "--size", 16)["backend"] == "cpu"
    assert "Backend: cpu (CuPy is not installed)" in fdg.stderr


def test_doctor_checks_what_it_chooses(fdg, monkeypatch):
    checks = fdg("doctor")["checks"]
    assert [check["part"] for check in checks if check["chosen"] and check["passed"]] == [
        "decoder",
        "backend",
        "device",
    ]
    monkeypatch.setattr("fdg_kernels.cpu.gaussian_highpass", lambda images, _: images[..., :1])
    assert "These checks failed: backend cpu" in fdg.fails("doctor")


@pytest.mark.gpu
def test_doctor_chooses_the_gpu(fdg):
    outcome = fdg("doctor")
    assert outcome["backend"] == outcome["device"] == "cuda"
