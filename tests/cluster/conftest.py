import os
import shutil
import subprocess

import pytest


@pytest.fixture(autouse=True)
def _needs_slurm(request):
    """Only the cluster from scripts/local_slurm.sh will do: tests must not queue jobs on a real one."""
    if not request.node.get_closest_marker("slurm"):
        return
    if shutil.which("sinfo") and os.environ.get("SLURM_CONF"):
        nodes = subprocess.run(["sinfo", "--noheader", "--format", "%P %N"], capture_output=True, text=True).stdout
        if nodes.split() == ["debug*", "node[1-2]", "urgent", "node[1-2]"]:
            return
    problem = "needs the cluster that scripts/local_slurm.sh starts, and SLURM_CONF"
    (pytest.fail if os.environ.get("HFTRAIN_REQUIRE_SLURM") == "1" else pytest.skip)(problem)


@pytest.fixture
def broken_worker(tmp_path, monkeypatch):
    """Make each training process run some code as it starts. Returns the file that gets a line for each start."""

    def install(code):
        starts = tmp_path / "starts"
        (tmp_path / "site").mkdir()
        (tmp_path / "site" / "sitecustomize.py").write_text(
            "import os, signal, sys, time\n"
            "if 'hftrain.cluster.worker' in sys.orig_argv:\n"
            f"    print(os.getpid(), file=open({str(starts)!r}, 'a'), flush=True)\n"
            f"    {code}\n"
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
        return starts

    return install
