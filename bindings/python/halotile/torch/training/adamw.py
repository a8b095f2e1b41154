"""`ht.AdamW`."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from halotile import _abi
from halotile._abi import InvalidArgument, Unsupported, check, library
from halotile.torch import _adapter
from halotile.torch._op import CODES
from halotile.torch.ranks.flat import ALL_CODES
from halotile.torch.sharding.specs import FLOATS, memory_order
from halotile.torch.training.state import fp32_like, wait_for_device

ARRAYS = ("exp_avg", "exp_avg_sq", "master")


def _flat(tensor: Tensor, device: torch.device) -> _abi.Tensor:
    adapter = _adapter.current
    place = adapter.place(device) if tensor.device == device else adapter.host_place(device)
    length = ctypes.pointer(ctypes.c_int64(tensor.numel()))
    return _abi.Tensor(tensor.data_ptr(), place, 1, ALL_CODES[tensor.dtype], length)


class AdamW(torch.optim.Optimizer):  # type: ignore[misc]
    """PyTorch's AdamW in one pass with no temporaries, whose bits do not depend on how parameters
    are cut. A half-precision parameter gets an fp32 master, so change it only through a checkpoint
    of both. With `offload`, the state stays in pinned host memory."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        offload: bool = False,
    ) -> None:
        for name, value, is_good, needed in (
            ("lr", lr, lr >= 0, "0 or more"),
            ("betas", betas, len(betas) == 2 and all(0 <= b < 1 for b in betas), "two of 0 to 1"),
            ("eps", eps, eps > 0, "positive"),
            ("weight_decay", weight_decay, weight_decay >= 0, "0 or more"),
        ):
            if not is_good:
                raise InvalidArgument(f"{name} is {value}, but must be {needed}")
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )
        self.offload = offload
        self._rows: dict[Tensor, tuple[list[int], _abi.AdamWTensors]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "offload": self.offload, "_rows": {}}

    def _start(self, parameter: Tensor, saved: dict[str, Any]) -> None:
        is_dense = parameter.permute(memory_order(parameter)).is_contiguous()
        if parameter.dtype not in FLOATS or not is_dense:
            raise Unsupported(
                f"a parameter is {parameter.dtype} with strides {parameter.stride()}, but must be "
                "a dense float32, bfloat16 or float16; use torch.optim.AdamW"
            )
        state = self.state[parameter] = {"step": int(saved.get("step", 0))}
        for name in ARRAYS[: 2 if parameter.dtype == torch.float32 else 3]:
            array = state[name] = fp32_like(parameter, self.offload)
            if name in saved or name == "master":
                array.copy_(saved.get(name, parameter.detach()))
            else:
                array.zero_()

    def _row(self, parameter: Tensor) -> _abi.AdamWTensors:
        state, device = self.state[parameter], parameter.device
        addresses = [parameter.data_ptr(), *[state[x].data_ptr() for x in ARRAYS if x in state]]
        known, row = self._rows.get(parameter, (None, None))
        if row is None or known != addresses:
            if state["exp_avg"].shape != parameter.shape:
                raise InvalidArgument(
                    "a parameter has changed its shape; make the optimizer after ht.shard"
                )
            own = _flat(parameter, device)
            row = _abi.AdamWTensors(own, own, *(_flat(state[name], device) for name in ARRAYS[:2]))
            if "master" in state:
                row.parameter, row.copy = _flat(state["master"], device), own
            self._rows[parameter] = addresses, row
        return row

    def _update(self, parameters: Sequence[Tensor], group: dict[str, Any], step: int) -> None:
        device, rows, gradients = parameters[0].device, [], []
        for parameter in parameters:
            gradient = parameter.grad
            if gradient.is_sparse or gradient.stride() != parameter.stride():
                gradient = torch.empty_like(parameter).copy_(gradient.to_dense())
            gradients.append(gradient)
            row = self._row(parameter)
            row.gradient.data, row.gradient.dtype = gradient.data_ptr(), CODES[gradient.dtype]
            rows.append(row)
        rate = torch.full((1,), float(group["lr"]), dtype=torch.float32, device=device)
        count = torch.full((1,), step, dtype=torch.int64, device=device)
        args = _abi.new(
            "adamw_args",
            count=len(rows),
            tensors=(_abi.AdamWTensors * len(rows))(*rows),
            rate=ctypes.pointer(_flat(rate, device)),
            step=ctypes.pointer(_flat(count, device)),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=group["eps"],
            weight_decay=group["weight_decay"],
        )
        check(library.ht_adamw_step(ctypes.byref(args), _adapter.current.stream(device).handle))
        torch.autograd.graph.increment_version(parameters)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                batches: dict[tuple[torch.device, int], list[Tensor]] = {}
                for parameter in group["params"]:
                    if parameter.grad is None:
                        continue
                    if not self.state.get(parameter):
                        self._start(parameter, {})
                    state = self.state[parameter]
                    state["step"] += 1
                    if parameter.numel() > 0:
                        batches.setdefault((parameter.device, state["step"]), []).append(parameter)
                for (_, step), parameters in batches.items():
                    self._update(parameters, group, step)
        return loss

    def state_dict(self) -> Any:
        for device in {each.device for each in self.state} if self.offload else ():
            wait_for_device(device)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch's own would round the state to the parameter's dtype, on its device."""
        super().load_state_dict({**state_dict, "state": {}})
        self._rows = {}
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for index, parameter in zip(saved["params"], group["params"], strict=True):
                if state_dict["state"].get(index):
                    self._start(parameter, state_dict["state"][index])
