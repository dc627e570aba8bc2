"""What only the simulated GPU can show, and the one seam through which lowres reaches any GPU."""

import os
import re
import subprocess
import sys

import pytest
import torch

from lowres.device import cuda
from lowres.libraries import library_environment
from tests.support.project import REPOSITORY


@pytest.mark.parametrize("card", ["a100-80g", "v100-32g"])
def test_inside(simulated, tmp_path, card):
    tests = REPOSITORY / "tests" / "inside_simulated_gpu.py"
    command = [sys.executable, "-m", "pytest", "--cuda", "-q", "-pno:cacheprovider", f"--basetemp={tmp_path}", tests]
    done = subprocess.run(command, env=os.environ | simulated(card), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_only_the_seam_names_cuda_to_torch():
    """Any other such line would be skipped on the simulated GPU."""
    direct = re.compile(r"""torch\.cuda\.(?!init)|\.cuda\(|is_cuda|\.type [=!]= "cuda"|(device|autocast|to)\("cuda""")
    files = [*REPOSITORY.glob("lowres/**/*.py"), *REPOSITORY.glob("recipes/*/*.py")]
    assert len(files) > 100
    assert [path.name for path in files if direct.search(path.read_text())] == []


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"), True),
        (torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be reported later"), True),
        (torch.OutOfMemoryError("CUDA out of memory"), True),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), False),
        (ValueError("out of memory"), False),
    ],
)
def test_out_of_memory_is_known_whichever_library_says_it(error, expected):
    assert cuda.is_out_of_memory(error) == expected


def test_a_worker_gets_none_of_torchs_triton_kernels():
    check = "from torch._native.common_utils import check_native_jit_disabled as off; assert off()"
    subprocess.run([sys.executable, "-c", check], env=library_environment(), check=True)


def test_the_callers_choice_of_kernels_comes_back():
    with cuda.cudnn_settings():
        assert (torch.backends.cudnn.allow_tf32, torch.backends.cuda.cudnn_sdp_enabled()) == (False, False)
    assert (torch.backends.cudnn.allow_tf32, torch.backends.cuda.cudnn_sdp_enabled()) == (True, True)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_a_caller_may_have_used_torchs_newer_precision_switches(precision):
    cudnn = torch.backends.cudnn
    try:
        torch.backends.fp32_precision = cudnn.conv.fp32_precision = precision
        with cuda.cudnn_settings():
            assert (cudnn.conv.fp32_precision, cudnn.allow_tf32) == ("ieee", False)
        assert cudnn.conv.fp32_precision == precision
    finally:
        torch.backends.fp32_precision, cudnn.allow_tf32 = "none", True
