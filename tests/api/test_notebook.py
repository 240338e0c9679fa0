"""The example notebook, and an interrupt, in real kernels."""

import json
import os
import signal
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from hftrain.console import LIBRARY_ENVIRONMENT
from tests import tiny
from tests.processes import ROOT, hftrain_cli

TRAINING = """
import os, time, hftrain, transformers
from hftrain.methods.sft import SftEncoder
from hftrain.models.kinds import CausalLm

class Kind(CausalLm):
    pass

class InCell(SftEncoder):
    pass

class Pause(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 1 and not os.path.exists("paused"):
            open("paused", "w").close()
            print("interrupt now", flush=True)
            time.sleep(3)

def train(**more):
    settings = {settings!r} | {{"method.encoder": InCell, "method.model": Kind}} | more
    return hftrain.train(settings, train_data={rows!r}, callbacks=[Pause()], hooks=[lambda: print("hooked")])
"""


class Client(NotebookClient):
    """Presses the stop button when a cell asks for it."""

    def process_message(self, message, cell, index):
        if "interrupt now" in message["content"].get("text", ""):
            self.km.provisioner.process.send_signal(signal.SIGINT)
        return super().process_message(message, cell, index)


def executed(notebook, **options):
    # Under pytest, a kernel would not show what is written to its file descriptors.
    names = os.environ.keys() - {*LIBRARY_ENVIRONMENT, "PYTEST_CURRENT_TEST"}
    env = {name: os.environ[name] for name in names} | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": os.getcwd()}
    return Client(notebook, timeout=180, coalesce_streams=True, **options).execute(env=env)


def printed(cell, stream="stdout"):
    return "".join(output.text for output in cell.outputs if output.get("name") == stream)


def pages(cell):
    return [output.data["text/html"] for output in cell.outputs if "text/html" in output.get("data", {})]


@pytest.mark.slow
def test_the_example(tiny_llama):
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells) and cells[0].source.startswith("MODEL = ")
    cells[0].source = f"MODEL = {str(tiny_llama)!r}"
    notebook.cells.append(new_code_cell("print(list(losses.by_step))"))
    executed(notebook)

    (training,) = [cell for cell in cells if "hftrain.train(" in cell.source]
    bar, result = pages(training)
    assert '<progress value="18" max="18">' in bar and "eval_accuracy" in result
    assert "24 examples" in printed(training) and "tokens/s" not in printed(training)
    assert json.loads(printed(notebook.cells[-1])) == [1, 3, 6, 9, 12, 15, 18]
    inspection, _, evaluation, prediction = calls = [cell for cell in cells if "hftrain." in cell.source]
    assert "train_data: 24 examples" in pages(inspection)[0]
    assert 0 <= float(evaluation.outputs[-1].data["text/plain"]) <= 1
    assert [printed(cell, "stderr") for cell in calls] == ["", "", "", ""]
    assert "I cannot find my card." in pages(prediction)[-1] and "<th>score</th>" in pages(prediction)[-1]


@pytest.mark.slow
def test_an_interrupt_saves_and_a_new_kernel_continues(settings, tiny_llama):
    definitions = TRAINING.format(
        settings=settings | {"model.name": str(tiny_llama), "output_dir": ""}, rows=tiny.chat_rows(8)
    )
    sources = [definitions, "train()", "train(output_dir='bad', tokenizer=lambda: 1 / 0)"]
    first = executed(new_notebook(cells=list(map(new_code_cell, sources))), allow_errors=True)
    mistake = first.cells[2].outputs[-1]
    assert mistake.ename == "ZeroDivisionError" and "<lambda>" in mistake.traceback[-2]
    error = first.cells[1].outputs[-1]
    assert error.ename == "Interrupted" and len(error.traceback) == 1
    assert "Saving after this step" in printed(first.cells[1]) and not printed(first.cells[1], "stderr")

    (run,) = Path("runs").iterdir()
    refusal = hftrain_cli(run / "config.yaml", expect=2).stderr
    assert "is an object of the notebook or script that started this run" in refusal

    scoring = f"hftrain.evaluate('whole', eval_data={tiny.chat_rows(2)!r}, metrics=['exact_match'], base=False)"
    sources = [definitions, "train()", "train(output_dir='whole')", scoring]
    second = executed(new_notebook(cells=list(map(new_code_cell, sources))))
    assert "at step 2 of 3" in printed(second.cells[1]) and "hooked" in printed(second.cells[1])
    assert (run / "final/model.safetensors").read_bytes() == Path("whole/final/model.safetensors").read_bytes()
    assert "Answering  2/2" in pages(second.cells[3])[0] and not printed(second.cells[3], "stderr")
