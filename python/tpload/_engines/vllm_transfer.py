"""vLLM's weight-transfer method "tpload": its workers are the targets of a trainer's `transfer`."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import vllm
from torch._C._distributed_c10d import TCPStore
from vllm.distributed.weight_transfer import base
from vllm.logger import init_logger
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

from tpload._engines.live_rounds import LIVE, LiveRounds
from tpload._engines.reader import Reader, Seat, gpu_of
from tpload._engines.versions import warn_if_untested
from tpload._errors import RequestError
from tpload._transfer import config_text
from tpload._vllm import TESTED

logger = init_logger("vllm.tpload")  # vLLM prints only the loggers under its own.


@dataclass
class InitInfo(base.WeightTransferInitInfo):  # type: ignore[misc]
    """The joint group's store, as vLLM's NCCL method names it. The trainer's rank 0 hosts it."""

    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    """Names and shapes come from the holders themselves."""


class TploadTransferEngine(base.WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    _group: dist.ProcessGroup | None = None

    def init_transfer_engine(self, info: InitInfo) -> None:
        warn_if_untested("vLLM", vllm.__version__, TESTED)
        self._options = {"allow_overflow": True, **info.options}
        self._reader = Reader("vLLM", self._options | {"cache": False}, logger)
        self._options.pop("record", None)
        parallel = self.parallel_config
        rank = info.rank_offset + parallel.data_parallel_index * parallel.world_size
        rank += parallel.rank % parallel.world_size
        store = TCPStore(info.master_address, info.master_port, info.world_size)
        self._group = dist.ProcessGroup(store, rank, info.world_size)

    def start_weight_update(self) -> None:
        """An update is one whole reload, which `receive_weights` begins and ends."""

    def finish_weight_update(self) -> None:
        """As `start_weight_update`."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def receive_weights(self, _: UpdateInfo) -> None:
        if self._group is None:
            raise RequestError("no trainer is connected; call init_weight_transfer_engine first")
        gpu, config = gpu_of(self.device), config_text(self.model_config.hf_config)
        rounds = LiveRounds(self._group, gpu, config, self._options)
        try:
            with self._reader.feeding(self.model, Seat(None, gpu, tuple), rounds, self._check):
                reload_weights_from_iterator(
                    self.vllm_config,
                    self.model,
                    self._reader.all_weights(LIVE),
                    True,
                    model_config=self.model_config,
                )
        except BaseException as cause:
            rounds.give_up(cause)
            raise

    def _check(self, loaded: set[str] | None) -> None:
        """A reload only warns of what it was not given, where a first load refuses."""
        if self.model_config.quantization is None and loaded is not None:
            usual = copy.copy(self.vllm_config.load_config)
            usual.load_format, usual.model_loader_extra_config = "auto", {}
            DefaultModelLoader(usual).track_weights_loading(self.model, loaded)

    def shutdown(self) -> None:
        self._group = None
