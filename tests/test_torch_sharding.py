"""attention on DTensors equals attention on the whole tensors."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked, and meet on Linux's loopback device")
def test_dtensors_on_four_ranks(tmp_path):
    command = [sys.executable, Path(__file__).with_name("torch_ranks.py"), tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert ran.returncode == 0, ran.stderr
