"""Two launchers on loopback, each with a local rank 0, as two machines would have."""

import json
import os
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from hftrain.cli.main import main
from tests.loopback_hub import LoopbackHub
from tests.processes import command


@pytest.mark.slow
def test_one_card_one_push_and_one_hook_call_under_zero3(basic, tmp_path):
    run, calls = tmp_path / "run", tmp_path / "calls"
    *launcher, _, _ = command("deepspeed_zero3")
    hook = ["hooks.note._target_=hftrain.hooks.run_command", f"hooks.note.command=echo $HFTRAIN_HUB_URL >> {calls}"]
    with LoopbackHub() as hub:
        nodes = [
            subprocess.Popen(
                [
                    *launcher,
                    "--num_machines=2",
                    f"--machine_rank={rank}",
                    "-m",
                    "hftrain",
                    *basic,
                    *hook,
                    "hub.repo=me/m",
                ],
                env=os.environ | hub.environment,
            )
            for rank in range(2)
        ]
        try:
            assert [node.wait(timeout=600) for node in nodes] == [0, 0]
        finally:
            for node in nodes:
                node.terminate()

    state = json.loads((run / "run.json").read_text())
    assert (state["engine"], state["world_size"]) == ("deepspeed", 2)
    assert calls.read_text() == f"{hub.url}/me/m\n"
    assert hub.requests.count("commit") == 1
    assert list(run.rglob("README.md")) == [run / "final" / "README.md"]
    assert hub.repos["me/m"].files["model.safetensors"] == (run / "final" / "model.safetensors").read_bytes()

    # The same checkpoint as a plain Trainer leaves it, with its weights only in ZeRO's shards.
    left_out = shutil.ignore_patterns("model.safetensors", "complete.json")
    shards = shutil.copytree(run / "checkpoint-4", tmp_path / "shards", ignore=left_out)
    main(["export", str(shards), str(tmp_path / "out")])
    weights = [load_file(folder / "model.safetensors") for folder in (tmp_path / "out", run / "final")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
