import json
from pathlib import Path

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from tests.support.processes import ROOT


def run_notebook(name, **parameters):
    """Run the code cells and return their globals. `parameters` override the parameters cell."""
    namespace = {}
    for cell in json.loads((ROOT / "notebooks" / name).read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec(TransformerManager().transform_cell("".join(cell["source"])), namespace)
            if "parameters" in cell["metadata"].get("tags", ()):
                namespace |= parameters
    return namespace


@pytest.mark.long
def test_tour_notebook_reconstructs_target_image():
    namespace = run_notebook("tour.ipynb")
    assert abs(namespace["fit"].image - namespace["photo"]).mean() < 0.03
    assert Path("truck.glb").exists() and Path("turn.gif").exists()


@pytest.mark.parametrize(
    ("model", "metric", "flags", "grid_count"),
    [
        ("demo", "mbs_own_mask", "--pairs=3", 2),
        ("demo_sis", "mcd_local", "--maps_per_class=1 --codes=2 --distance=ms_ssim", 4),
    ],
)
@pytest.mark.long
def test_evaluation_notebook_writes_metrics_and_image_grids(model, metric, flags, grid_count):
    namespace = run_notebook("evaluation.ipynb", MODEL=model, METRICS=metric, FLAGS=flags)
    assert 0 < namespace["report"]["scores"][metric] < 100
    assert len(list(namespace["out"].glob("*.png"))) == grid_count
