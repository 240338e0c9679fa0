"""Which of a model's layers LoRA can adapt: `all-linear` leaves out the others, and naming one is refused."""

import copy
import re
from collections.abc import Iterable
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from hftrain.console import log
from hftrain.errors import UserError

_NOT_A_PRODUCT = "it does more than multiply by its weight"
_BYPASSED = "the model reads its weight without calling it"
_FORBIDDEN = "PEFT forbids it in Mamba models"
_LOST = "PEFT could not load its adapter back"
_MAMBA_FAMILIES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
# A layer's name, and how its parent's class name ends. An adapter on such a layer does no harm, and learns nothing.
_BYPASSED_LAYERS = {"dt_proj": "MambaMixer", "classifier": "LongcatFlashTopkRouter"}


def fit_targets(model: nn.Module, settings: Any) -> None:
    """Change a LoraConfig for `all-linear` so that it suits the model, or refuse the targets that it names."""
    unfit = _unfit_layers(model)
    is_default = _is_all_linear(settings)
    matcher = copy.copy(settings)
    matcher.target_modules = ".*" if is_default else settings.target_modules or []
    matcher.layers_to_transform = None if is_default else settings.layers_to_transform
    chosen = {name: why for name, why in unfit.items() if check_target_module_exists(matcher, name)}
    if is_default:
        chosen = {name: why for name, why in chosen.items() if isinstance(model.get_submodule(name), nn.Linear)}
    if not chosen:
        return
    if is_default and set(chosen.values()) != {_BYPASSED}:
        _exclude(settings, _short_names(model, chosen))
        log.info("LoRA       leaves out %s", _listed(model, chosen))
        return
    targeted = {name for name, _ in model.named_modules() if check_target_module_exists(matcher, name)}
    if set(chosen.values()) != {_BYPASSED} or targeted == chosen.keys():
        raise UserError(f"peft.target_modules: LoRA cannot adapt {_listed(model, chosen)}. {_remedy(model)}")
    log.info("LoRA       has no effect on %s", _listed(model, chosen))  # They stay: saved adapters have them.


def leave_out(settings: Any, modules: list[str]) -> None:
    """Keep LoRA from all the layers in these modules, whatever its targets are."""
    if not modules:
        return
    earlier = settings.exclude_modules
    settings.exclude_modules = rf"(?:{'|'.join(map(re.escape, modules))})(?:\..*)?"
    if isinstance(earlier, str):
        settings.exclude_modules += f"|(?:{earlier})"
    elif earlier:
        _exclude(settings, sorted(earlier))


def explained(error: Exception, model: nn.Module) -> str:
    """PEFT's complaint, with a remedy if it is about the targets."""
    if unsupported := re.match(r"Target module (\w+)\(", str(error)):  # It goes on to print the whole module.
        return f"LoRA cannot adapt a {unsupported[1]}, which is not a linear layer. {_remedy(model)}"
    if "ParamWrapper" in str(error):
        return f"{error} That is how PEFT adapts fused experts: drop the setting, or list only attention's layers."
    return f"{error} {_remedy(model)}" if re.search("target.modules", str(error), re.IGNORECASE) else str(error)


def _remedy(model: nn.Module) -> str:
    unfit = _unfit_layers(model)
    fit = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D) and name not in unfit]
    names = sorted({_ending(name, 1) for name in fit if "lora_" not in name} - {"base_layer"})
    return f"Use peft.target_modules=all-linear, or choose among: {', '.join(names)}."


def report_frozen_experts(model: Any, settings: Any) -> None:
    """Experts that are stacked in one parameter are no linear layers, and PEFT adapts them only in some families."""
    frozen = [
        name
        for name, weight in model.named_parameters()
        if len(getattr(weight, "ds_shape", weight.shape)) == 3
        and "expert" in name
        and not (weight.requires_grad or "base_layer" in name)
    ]
    if frozen and not settings.target_parameters:
        names = ",".join(sorted({_ending(name, 2) for name in frozen}))
        log.info("LoRA       leaves out the fused experts. To adapt them, add 'peft.target_parameters=[%s]'", names)


def _is_all_linear(settings: Any) -> bool:
    return isinstance(settings.target_modules, str) and settings.target_modules.lower() == "all-linear"


def _unfit_layers(model: nn.Module) -> dict[str, str]:
    """Each one's name, and the reason."""
    is_mamba = getattr(getattr(model, "config", None), "model_type", None) in _MAMBA_FAMILIES
    is_product: dict[type, bool] = {}
    unfit = {}
    for name, layer in model.named_modules():
        parent, _, own_name = name.rpartition(".")
        if is_mamba and own_name in ("out_proj", "conv1d"):
            unfit[name] = _FORBIDDEN
        elif isinstance(layer, nn.Linear):
            if type(layer) not in is_product:
                is_product[type(layer)] = _acts_as_linear(layer)
            if not is_product[type(layer)]:
                unfit[name] = _NOT_A_PRODUCT
            elif type(model.get_submodule(parent)).__name__.endswith(_BYPASSED_LAYERS.get(own_name, ())):
                unfit[name] = _BYPASSED
    return dict.fromkeys(_renamed_on_loading(model), _LOST) | unfit


def _renamed_on_loading(model: nn.Module) -> list[str]:
    """PEFT translates an adapter's names as if they came from an old checkpoint, and skips those that it garbles."""
    layers = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and "lora_" not in name]
    keys = {f"base_model.model.{name}.lora_A.weight": name for name in layers}
    saved = dict.fromkeys(keys, torch.empty(1, 1))
    loaded = convert_peft_adapter_state_dict_for_transformers(model, peft.LoraConfig(), saved)
    return [name for key, name in keys.items() if key not in loaded]


def _acts_as_linear(layer: nn.Linear) -> bool:
    """Whether LoRA's update can be added to its output. Routers return their choices; grouped layers, other shapes."""
    if type(layer).forward is nn.Linear.forward or not type(layer).__module__.startswith("transformers"):
        return True  # Quantised layers are subclasses too, and PEFT knows them.
    if type(layer.weight) is not nn.Parameter or not layer.weight.is_floating_point():
        return True
    # Weights may be sharded or absent, and only shapes matter.
    weights = {
        name: torch.empty(getattr(weight, "ds_shape", weight.shape), device="meta")
        for name, weight in [*layer.named_parameters(), *layer.named_buffers()]
    }
    try:
        output = torch.func.functional_call(layer, weights, torch.empty(3, 5, layer.in_features, device="meta"))
    except Exception:  # A model's own code may just need real tensors; transformers' fails only on the wrong shape.
        return not type(layer).__module__.startswith("transformers.models.")
    return isinstance(output, torch.Tensor) and output.shape == (3, 5, layer.out_features)


def _exclude(settings: Any, names: Iterable[str]) -> None:
    if isinstance(settings.exclude_modules, str):
        endings = "|".join(map(re.escape, names))
        settings.exclude_modules = rf"(?:{settings.exclude_modules})|(?:.*\.)?(?:{endings})"
    else:
        settings.exclude_modules = {*(settings.exclude_modules or ()), *names}


def _short_names(model: nn.Module, layers: dict[str, str]) -> dict[str, str]:
    """For these layers, the shortest endings that name no other module, each with its reason."""
    others = [name for name, _ in model.named_modules() if name not in layers]
    short: dict[str, str] = {}
    for parts in range(1, max(name.count(".") for name in layers) + 2):
        taken = {_ending(name, parts) for name in others}
        short |= {_ending(name, parts): why for name, why in layers.items() if _ending(name, parts) not in taken}
        layers = {name: why for name, why in layers.items() if _ending(name, parts) in taken}
    return short


def _listed(model: nn.Module, layers: dict[str, str]) -> str:
    short = _short_names(model, layers)
    groups = {why: ", ".join(name for name in short if short[name] == why) for why in short.values()}
    return "; ".join(f"{names} ({why})" for why, names in groups.items())


def _ending(name: str, parts: int) -> str:
    return ".".join(name.split(".")[-parts:])
