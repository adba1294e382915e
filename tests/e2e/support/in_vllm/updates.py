"""Generates with a whole engine after each update that a trainer sends it."""

import functools

from tokens import generate, started


def prepare(**request):
    return 1, functools.partial(run_engine, **request)


def run_engine(_rank, _scratch, folder, tp, reload_mode, joint_group, updates):
    config = {"backend": "tpload"}
    with started(folder, tp, reload_mode, weight_transfer_config=config) as engine:
        results = [generate(engine)]
        engine.init_weight_transfer_engine({"init_info": joint_group})
        for _ in range(updates):
            engine.start_weight_update()
            engine.update_weights({"update_info": {}})
            engine.finish_weight_update()
            results.append(generate(engine))
        return results
