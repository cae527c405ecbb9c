"""Times the PyTorch metric packages from uint8 images to their outputs, with channels last."""

import importlib
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.nn.functional import interpolate

from benchmarks.job import GRID_SIZE, Job, Result
from benchmarks.peers import giraffe_hd
from benchmarks.peers.device import DEVICE, create_peer_command_result, measure

Workload = Callable[[Any], Any]


def _to_unit_tensor(pixels: np.ndarray) -> Any:
    return torch.from_numpy(pixels).to(DEVICE).movedim(-1, -3) / 255


def _as_channel_constant(*values: float) -> Any:
    return torch.tensor(values, device=DEVICE).view(1, 3, 1, 1)


def _normalize_imagenet(images: Any) -> Any:
    mean = _as_channel_constant(0.485, 0.456, 0.406)
    stddev = _as_channel_constant(0.229, 0.224, 0.225)
    return (images - mean) / stddev


def _export_and_prepare(job: Job, network: Any, rename_key: Callable[[str], str] = str) -> Any:
    """Save the weights for our side, and return `network` in eval mode on `DEVICE`."""
    torch.save(
        {rename_key(key): tensor for key, tensor in network.state_dict().items()}, job.weights_file
    )
    return network.eval().to(DEVICE, memory_format=torch.channels_last)


def create_lpips_network(job: Job) -> Any:
    """Return the lpips package's VGG network, with random weights and non-negative heads."""
    network = importlib.import_module("lpips").LPIPS(pretrained=False, net="vgg", pnet_rand=True)
    for head in network.lins:
        head.model[1].weight.data.abs_()
    return _export_and_prepare(
        job, network, lambda x: f"features{x[10:]}" if x.startswith("net.") else x
    )


def _create_lpips_workload(job: Job) -> Workload:
    network = create_lpips_network(job)

    def compute_distances(a: Any, b: Any) -> Any:
        return network(a, b, normalize=True).flatten()

    def compute_grid_means(pixels: np.ndarray) -> Any:
        grid = _to_unit_tensor(pixels)
        pairs = [*itertools.combinations(range(GRID_SIZE), 2)]
        distances_by_axis = (
            [compute_distances(x[:, i], x[:, j]) for i, j in pairs]
            for x in (grid, grid.transpose(0, 1))
        )
        return torch.stack(
            [torch.cat(axis_distances).mean() for axis_distances in distances_by_axis]
        )

    if job.kind == "lpips_grid":
        return compute_grid_means
    return lambda pair: compute_distances(*map(_to_unit_tensor, pair))


def _create_ms_ssim_workload(job: Job) -> Workload:
    similarity = importlib.import_module("pytorch_msssim").ms_ssim
    return lambda pair: similarity(*map(_to_unit_tensor, pair), 1, False)


def _import_pytorch_fid() -> Any:
    """Import pytorch-fid, patching `sqrtm` to accept `disp`, which SciPy has removed."""
    module = importlib.import_module("pytorch_fid.fid_score")
    sqrtm = module.linalg.sqrtm
    mock.patch.object(module.linalg, "sqrtm", lambda x, disp: (sqrtm(x), None)).start()
    return module


def _create_frechet_workload(job: Job) -> Workload:
    distance = _import_pytorch_fid().calculate_frechet_distance

    def run_workload(feature_sets: tuple[np.ndarray, ...]) -> Any:
        return distance(
            *(y for x in feature_sets for y in (x.mean(0, float), np.cov(x, rowvar=False)))
        )

    return run_workload


def _create_kid_workload(job: Job) -> Workload:
    """Use torchmetrics's MMD with our subset count and size."""
    mmd = importlib.import_module("torchmetrics.image.kid").poly_mmd

    def run_workload(feature_sets: tuple[np.ndarray, ...]) -> Any:
        rng = np.random.default_rng(0)
        tensors = [torch.from_numpy(x).to(DEVICE) for x in feature_sets]
        subsets = (
            [x[rng.choice(len(x), 1000, replace=False)] for x in tensors] for _ in range(100)
        )
        return torch.stack([mmd(*pair) for pair in subsets]).mean()

    return run_workload


def _run_fid_command(job: Job) -> None:
    """Run pytorch-fid's command, with the weights read from a file."""
    directory, weights = job.get_image_directory(sys.argv[2]), torch.load(job.weights_file)
    mock.patch("pytorch_fid.inception.load_state_dict_from_url", return_value=weights).start()
    sys.argv[1:] = [f"{directory}/0", f"{directory}/1"]
    _import_pytorch_fid().main()


def _create_inception_workload(job: Job) -> Workload:
    package = importlib.import_module("pytorch_fid.inception")
    with (
        mock.patch.object(package, "load_state_dict_from_url"),
        mock.patch("torch.nn.Module.load_state_dict"),
    ):
        full_network = package.fid_inception_v3()
    with mock.patch.object(
        package, "fid_inception_v3", return_value=_export_and_prepare(job, full_network)
    ):
        network = package.InceptionV3().eval()
    return lambda pixels: network(_to_unit_tensor(pixels))[0].flatten(1)


def _create_dinov2_workload(job: Job) -> Workload:
    package = importlib.import_module("transformers")
    config = package.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    network = package.Dinov2Model(config)
    network.embeddings.position_embeddings.data.zero_()  # Our side resizes them differently.
    # Unlike state_dict(), save_pretrained() uses the published keys.
    network.save_pretrained(job.exchange_directory)
    Path(job.exchange_directory, "model.safetensors").rename(job.weights_file)
    network.eval().to(DEVICE)
    return lambda pixels: network(_normalize_imagenet(_to_unit_tensor(pixels))).pooler_output


def _create_deeplabv3(job: Job) -> Callable[[Any], Any]:
    models = importlib.import_module("torchvision.models.segmentation")
    network = _export_and_prepare(
        job, models.deeplabv3_resnet101(weights_backbone=None, num_classes=21)
    )
    return lambda images: network(_normalize_imagenet(images))["out"]


def _create_upernet(job: Job) -> Callable[[Any], Any]:
    models = importlib.import_module("mit_semseg.models.models")
    encoder = models.Resnet(models.resnet.resnet101(pretrained=False))
    decoder = models.UPerNet(num_class=150, fc_dim=2048, fpn_dim=512)
    _export_and_prepare(job, torch.nn.ModuleDict({"encoder": encoder, "decoder": decoder}))
    return lambda images: decoder(encoder(_normalize_imagenet(images), return_feature_maps=True))


def _create_deeplabv2(job: Job) -> Callable[[Any], Any]:
    network = _export_and_prepare(
        job, importlib.import_module("libs.models").DeepLabV2_ResNet101_MSC(182)
    )
    return lambda images: network(
        255 * images.flip(1) - _as_channel_constant(104.008, 116.669, 122.675)
    )


def _create_segmentation_workload(job: Job) -> Workload:
    predict_logits = {
        "deeplabv3": _create_deeplabv3,
        "upernet": _create_upernet,
        "deeplabv2": _create_deeplabv2,
    }[job.kind](job)

    def run_workload(pixels: np.ndarray) -> Any:
        logits = predict_logits(_to_unit_tensor(pixels))
        return interpolate(logits, job.size, mode="bilinear").argmax(dim=1)

    return run_workload


def _create_mbs_workload(job: Job) -> Workload:
    peer, predict_logits = giraffe_hd.Peer(job, DEVICE), _create_deeplabv3(job)
    torch.save(peer.create_checkpoint(), job.checkpoint_file)

    def run_workload(_: int) -> Any:
        scene, other = (peer.generator.get_rand_rep(job.batch) for _ in range(2))
        other[2:7] = scene[2:7]
        a, b = (peer.render(x).clamp(-1, 1) / 2 + 0.5 for x in (scene, other))
        common = (predict_logits(a).argmax(dim=1) != 15) & (predict_logits(b).argmax(dim=1) != 15)
        changed = ((a - b).abs() >= 1 / 255).any(dim=1) & common
        return changed.sum(dim=(1, 2)) / common.sum(dim=(1, 2))

    return run_workload


def run(job: Job) -> Result:
    sys.path.insert(0, job.checkout)
    if job.kind == "fid_command":
        _run_fid_command(job)
        return {}
    if job.kind == "evaluate_command":
        _create_inception_workload(job)
        return create_peer_command_result(job, "fid_command")
    factories = {
        "lpips": _create_lpips_workload,
        "lpips_grid": _create_lpips_workload,
        "ms_ssim": _create_ms_ssim_workload,
        "mbs": _create_mbs_workload,
        "inception": _create_inception_workload,
        "dinov2": _create_dinov2_workload,
        "frechet": _create_frechet_workload,
        "kid": _create_kid_workload,
    }
    workload, outputs = factories.get(job.kind, _create_segmentation_workload)(job), []
    with torch.inference_mode():
        result = measure(
            job,
            lambda inputs: outputs.append(torch.as_tensor(workload(inputs)).cpu()),
            job.sample_metric_inputs,
        )
    np.savez(job.peer_output_file, output=outputs[0].numpy())
    return result
