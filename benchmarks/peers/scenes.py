"""Times the upstream GIRAFFE HD and GIRAFFE. They need SciPy."""

import numpy as np
import torch

from benchmarks.job import Job, Result
from benchmarks.peers import giraffe, giraffe_hd
from benchmarks.peers.device import DEVICE, create_peer_command_result, measure


def run(job: Job) -> Result:
    module = giraffe if job.model == "giraffe" else giraffe_hd
    peer = module.Peer(job, DEVICE)
    if job.kind == "train":
        return measure(job, peer.create_train_step())
    with torch.inference_mode():
        if job.kind == "write_images":
            peer.write_images()
            return {}
        # Use a batch of one, because upstream cameras depend on the other examples.
        scene, image = peer.render_reference()
        arrays = {f"scene_{i}": torch.as_tensor(x).cpu().numpy() for i, x in enumerate(scene)}
        np.savez(job.peer_output_file, image=image.cpu().numpy(), **arrays)
        torch.save(peer.create_checkpoint(), job.checkpoint_file)
        if job.kind == "render_command":
            return create_peer_command_result(job, "write_images")
        # Upstream has no render cache, so a sweep costs as much as any batch.
        return measure(job, lambda _: peer.render().cpu().numpy())
