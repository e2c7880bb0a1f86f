"""One study, run as a user's script would be.

Usage: study_script.py RESULT [--devices N] [--process RANK PORT] [--checkpoint PATH] [--block]
"""

import argparse
import time

import jax
import numpy as np

import rbjax as rb

REPLICATE_COUNT = 3 * 2**16 + 1000


def build_simulation(**options):
    model = rb.Model(
        lambda mu: -(mu**2) / 2,
        lambda mu, y: -((y - mu) ** 2),
        0.0,
        sample_prior=jax.random.normal,
        simulate=lambda key, mu: mu + 0.5**0.5 * jax.random.normal(key),
    )
    return rb.Simulation(model, None, lambda belief, mu: (belief.log_ratio(mu), mu), **options)


def block_after_first_save():
    write_blocks = rb.studies.execution.runner.write_blocks

    def write_and_sleep(directory, description, blocks):
        write_blocks(directory, description, blocks)
        time.sleep(300 * bool(blocks))

    rb.studies.execution.runner.write_blocks = write_and_sleep


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("result")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--process", type=int, nargs=2)
    parser.add_argument("--checkpoint")
    parser.add_argument("--block", action="store_true")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", arguments.devices)
    if arguments.process:
        address = f"127.0.0.1:{arguments.process[1]}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=arguments.process[0],
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    if arguments.block:
        block_after_first_save()
    result = build_simulation().run(
        REPLICATE_COUNT, 7, keep=True, checkpoint=arguments.checkpoint, save_every=0
    )
    np.savez(arguments.result, values=result.values, mean=result.mean, devices=jax.device_count())
