"""The timed jobs, and the checkouts that their reference implementations (peers) need."""

from typing import NamedTuple

from benchmarks.job import GRID_SIZE, Job


class Checkout(NamedTuple):
    repository: str
    marker_path: str  # a file or directory that no other checkout has


CHECKOUTS = {
    "giraffe_hd": Checkout("AustinXY/GIRAFFEHD", "calc_mbs.py"),
    "giraffe": Checkout("autonomousvision/giraffe", "im2scene"),
    "oasis": Checkout("boschresearch/OASIS", "oasis.yml"),
    "spade": Checkout("NVlabs/SPADE", "trainers/pix2pix_trainer.py"),
    "scgan": Checkout("dvlab-research/SCGAN", "config/scgan_ade20k.yml"),
    "ctrl_sis": Checkout("boschresearch/ctrlsis", "directionmodels.py"),
    "upernet": Checkout("CSAILVision/semantic-segmentation-pytorch", "mit_semseg"),
    "deeplabv2": Checkout("kazuto1011/deeplab-pytorch", "libs/models/deeplabv2.py"),
}
MATMUL = Job("machine", "", "matmul", 2048, 1)


def _create_jobs(module: str, model: str, **shapes_by_kind: list[tuple[int, int]]) -> list[Job]:
    """Return one job for each kind and each of its (size, batch) pairs."""
    return [
        Job(module, model, kind, *shape)
        for kind, shapes in shapes_by_kind.items()
        for shape in shapes
    ]


_BATCHES_1_AND_9 = [(256, 1), (256, 9)]
_BATCHES_1_AND_17 = [(256, 1), (256, 17)]
_BATCHES_1_AND_33 = [(256, 1), (256, 33)]
PEER_JOBS = [
    *_create_jobs(
        "scenes",
        "giraffe_hd",
        render=[(64, 1), (64, 33), (256, 1), (256, 5), (1024, 1)],
        sweep=[(256, 5)],
        train=[(64, 4), (256, 4)],
        render_command=[(256, 9)],
    ),
    *_create_jobs(
        "scenes", "giraffe", render=[(64, 1), (64, 33), (256, 33)], train=[(64, 15), (256, 15)]
    ),
    *_create_jobs(
        "label_maps",
        "oasis",
        render=[(64, 33), (256, 1), (256, 5), (512, 1)],
        train=[(256, 2)],
        edit_command=[(256, 9)],
    ),
    *_create_jobs("label_maps", "spade", render=[(256, 1), (256, 3)], train=[(256, 2)]),
    *_create_jobs("label_maps", "scgan", render=[(256, 1), (256, 3)], train=[(256, 2)]),
    *_create_jobs("directions", "ctrl_sis", train=[(256, 2)], local_scores=[(256, 1)]),
    *_create_jobs("scores", "giraffe_hd", mbs=[(256, 3)]),
    *_create_jobs(
        "scores",
        "",
        lpips_grid=[(256, GRID_SIZE**2)],
        lpips=_BATCHES_1_AND_9,
        ms_ssim=_BATCHES_1_AND_33,
        inception=_BATCHES_1_AND_33,
        dinov2=[(224, 1), (224, 17)],
        deeplabv3=_BATCHES_1_AND_17,
        frechet=[(2048, 5001)],
        kid=[(2048, 5001)],
        evaluate_command=[(256, 201)],
    ),
    *_create_jobs("scores", "upernet", upernet=_BATCHES_1_AND_9),
    *_create_jobs("scores", "deeplabv2", deeplabv2=_BATCHES_1_AND_17),
    *_create_jobs("data", "giraffe_hd", load=[(256, 33), (1024, 33)], data_command=[(256, 501)]),
]
# These have no peer. They measure the latency of a command's first result.
START_UP_JOBS = _create_jobs(
    "start_up", "", help_command=[(0, 0)], render_command=[(64, 1)], main_command=[(64, 8)]
)
MODES = {
    "quick": [
        *_create_jobs("scenes", "giraffe_hd", render=[(64, 5)]),
        *_create_jobs("scenes", "giraffe", render=[(64, 5)]),
        *_create_jobs("label_maps", "oasis", render=[(64, 5)]),
        *_create_jobs("scores", "", lpips=[(64, 17)]),
        *_create_jobs("data", "giraffe_hd", load=[(256, 33)]),
        *START_UP_JOBS[:2],
    ],
    "full": [*PEER_JOBS, *START_UP_JOBS],
    # Ordered by memory use: a waiting job holds its memory until it has been timed.
    "gpu": [
        *_create_jobs("scenes", "giraffe_hd", render=[(256, 33), (1024, 5)]),
        *(
            job._replace(autocast=autocast)
            for job in _create_jobs("label_maps", "oasis", render=[(256, 33)], train=[(256, 8)])
            for autocast in (False, True)
        ),
        *_create_jobs("scenes", "giraffe_hd", train=[(256, 16)]),
    ],
}
