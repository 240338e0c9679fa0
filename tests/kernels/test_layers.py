"""Each faster layer against the model's own, in float64."""

import copy
import dataclasses

import peft
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP, LlamaRMSNorm

from hftrain.kernels import layers, products
from hftrain.kernels.layers import FastLayers
from tests import reference
from tests.batching.test_exact import assert_exact, make, trainer_for


@pytest.fixture(params=[True, False], ids=["onednn", "default"])
def library(request, monkeypatch):
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(products, "_onednn_is_faster", lambda: request.param)
    return request.param


def with_lora(width=48, outputs=80, **options):
    settings = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["0"], init_lora_weights=False, **options)
    return peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(width, outputs)), settings)


def results(model, inputs, autocast=False):
    inputs = inputs.detach().requires_grad_()
    with torch.autocast("cpu", enabled=autocast):
        output = model(inputs)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return [
        output,
        *torch.autograd.grad(output, [inputs, *(p for p in model.parameters() if p.requires_grad)], upstream),
    ]


def assert_close_to_float64(model, inputs, tolerance, autocast=False):
    expected = results(copy.deepcopy(model).double(), inputs.double())
    with FastLayers.of(model).in_use():
        found = results(model, inputs, autocast)
    assert [part.dtype for part in found] == [part.dtype for part in results(model, inputs, autocast)]
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() <= tolerance * other.norm()
    return found[0]


@pytest.mark.parametrize("shape", [(2, 7, 48), (5, 48), (48,), (1, 0, 48)])
@pytest.mark.parametrize("kind", ["linear", "lora", "lora with a trained bias"])
def test_float32_layers_are_exact(kind, shape, library):
    model = torch.nn.Linear(48, 80) if kind == "linear" else with_lora(bias="all" if "bias" in kind else "none")
    assert_close_to_float64(model, torch.randn(shape), 1e-6)


@pytest.mark.parametrize(
    ("weights", "autocast"),
    [(torch.float32, True), (torch.bfloat16, True), (torch.bfloat16, False)],
)
def test_lora_is_fused_in_16_bits_with_float32_adapters(weights, autocast):
    model = with_lora()
    model.base_model.model[0].base_layer.to(weights)
    output = assert_close_to_float64(model, torch.randn(9, 48).to(weights), 1e-2, autocast)
    assert "_Lora" in output.grad_fn.next_functions[0][0].name()


def test_lora_is_fused_on_4_bit_weights():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    base = torch.nn.Sequential(bitsandbytes.nn.Linear4bit(64, 128, quant_type="nf4").to("cpu"))
    base.is_loaded_in_4bit = True
    weight = bitsandbytes.functional.dequantize_4bit(base[0].weight.data, base[0].weight.quant_state)
    model, plain = peft.get_peft_model(base, with_lora().peft_config["default"]), with_lora(64, 128)
    plain.load_state_dict(
        {name: value for name, value in model.named_parameters() if "base_layer.w" not in name}, False
    )
    plain.base_model.model[0].base_layer.weight.data = weight
    inputs, fast = torch.randn(9, 64), FastLayers.of(model)
    assert [kernel.name for kernel in fast.found][:1] == ["fused LoRA"] and not fast.drop_inexact(inputs)
    with fast.in_use():
        torch.testing.assert_close(results(model, inputs), results(plain, inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("count", [15, 16, 64, 65])
def test_lora_is_exact_for_a_batch_of_new_tokens(count, library):
    model, inputs = with_lora(), torch.randn(count, 1, 48)
    with torch.no_grad():
        expected = model(inputs)
        with FastLayers.of(model).in_use():
            torch.testing.assert_close(model(inputs), expected)


def test_a_disabled_or_second_adapter_is_honoured():
    model, inputs = with_lora(), torch.randn(3, 48)
    model.add_adapter("other", model.peft_config["default"])
    with FastLayers.of(model).in_use():
        with model.disable_adapter():
            bare = model(inputs)
        model.set_adapter("other")
        other = model(inputs)
    torch.testing.assert_close((bare, other), (model.base_model.model[0].base_layer(inputs), model(inputs)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
@pytest.mark.parametrize("trained", [True, False])
def test_the_norm_is_exact_also_for_large_inputs(dtype, tolerance, trained):
    norm = LlamaRMSNorm(48).requires_grad_(trained)
    norm.weight.data.uniform_(-1, 3)
    output = assert_close_to_float64(norm.to(dtype), (torch.randn(2, 9, 48) * 300 + 100).to(dtype), tolerance)
    assert "_CpuNorm" in output.grad_fn.name()


def test_the_library_is_chosen_by_the_cpus_features(library):
    model = torch.nn.Linear(8, 8)
    with FastLayers.of(model).in_use(), torch.profiler.profile() as profile:
        model(torch.randn(4, 8, requires_grad=True)).sum().backward()
    assert sum("_linear_pointwise" in event.name for event in profile.events()) == (3 if library else 0)


def test_peft_still_makes_more_full_size_tensors_for_the_same_result():
    model, inputs = with_lora(64, 4096), torch.randn(2, 64, 64)

    def allocated():
        with torch.profiler.profile(profile_memory=True) as profile:
            model(inputs)
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    plain = allocated()
    with FastLayers.of(model).in_use():
        assert plain > 1.8 * allocated()


def test_a_kernel_with_a_wrong_gradient_is_dropped_in_one_line(tmp_path, monkeypatch, capsys):
    def halved_gradient(layer, inputs):
        output = layers.lora_forward(layer, inputs)
        return (output + output.detach()) / 2

    wrong = dataclasses.replace(layers.KERNELS[0], forward=halved_gradient)
    monkeypatch.setattr(layers, "KERNELS", (wrong, *layers.KERNELS[1:]))
    model = peft.get_peft_model(make("llama"), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    assert_exact(trainer_for(model, tmp_path), reference.random_examples(1))
    assert "in place of fused LoRA (its gradient is off by 50.00%)" in " ".join(capsys.readouterr().err.split())


def test_the_checks_leave_the_model_and_the_random_state_alone(tmp_path):
    model = peft.get_peft_model(make("llama"), peft.LoraConfig(target_modules="all-linear", lora_dropout=0.3)).train()
    trainer = trainer_for(model, tmp_path, prepare=False)
    state, weights = torch.get_rng_state(), copy.deepcopy(model.state_dict())
    trainer.prepare()
    assert "lean MLPs" in [kernel.name for kernel in trainer.fast_layers.found]
    assert torch.equal(state, torch.get_rng_state()) and all(weight.grad is None for weight in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert not any("forward" in vars(layer) for layer in model.modules())


@pytest.mark.parametrize("kind", ["linear", "lora", "norm", "mlp"])
def test_a_gradient_penalty_gets_its_second_derivative(kind, library):
    mlp = LlamaMLP(LlamaConfig(hidden_size=48, intermediate_size=64, num_attention_heads=1))
    model = {"linear": torch.nn.Linear(48, 80), "lora": with_lora(), "norm": LlamaRMSNorm(48), "mlp": mlp}[kind]
    inputs = torch.randn(5, 48, requires_grad=True)

    def penalty_gradients():
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        wanted = [inputs, *(weight for weight in model.parameters() if weight.requires_grad)]
        return torch.autograd.grad(slope.square().sum(), wanted, materialize_grads=True)

    expected = penalty_gradients()
    with FastLayers.of(model).in_use():
        torch.testing.assert_close(penalty_gradients(), expected, atol=1e-4, rtol=1e-4)


def test_small_gradients_survive_float16_weights_without_loss_scaling():
    model, inputs = with_lora(), torch.randn(9, 48).half()
    layer = model.base_model.model[0]
    layer.base_layer.half()
    layer.lora_B["default"].weight.data *= 1e-4
    with FastLayers.of(model).in_use():
        (model(inputs).float().sum() * 1e-5).backward()
    assert layer.lora_A["default"].weight.grad.all()
    assert not FastLayers.of(model).drop_inexact(inputs)


def test_a_linear_layer_takes_what_torchs_takes(library):
    model, inputs = torch.nn.Linear(48, 80), torch.randn(6, 4, 48)
    for strided in (inputs[:, 0], inputs.flatten().unfold(0, 48, 5), inputs[0, :1].expand(3, 48)):
        assert_close_to_float64(model, strided, 1e-6)
    nested = torch.nested.nested_tensor([inputs[0], inputs[1, :2]], layout=torch.jagged)

    def unusual():
        return model(inputs[0].to_sparse()), model(nested).values(), torch.vmap(model)(inputs), model(input=inputs)

    expected = unusual()
    with FastLayers.of(model).in_use():
        torch.testing.assert_close(unusual(), expected)


def test_onednn_never_gets_a_weight_with_gaps():
    """It would be a hundred times slower. A classifier's first token is such a view."""
    first_tokens = torch.randn(6, 4, 48)[:, 0].T
    assert products._without_gaps(first_tokens).is_contiguous()
    transposed = torch.randn(6, 48).T
    assert products._without_gaps(transposed) is transposed


@pytest.mark.parametrize(
    ("name", "capability", "has_mkl", "expected"),
    [
        ("AMD EPYC", "AVX512", True, True),
        ("AMD EPYC", "AVX2", True, False),
        ("Intel Xeon", "AVX512", True, False),
        ("Intel Xeon", "AVX512", False, True),
    ],
)
def test_onednn_is_used_only_where_the_default_leaves_avx512_idle(monkeypatch, name, capability, has_mkl, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: has_mkl)
    assert products._onednn_is_faster.__wrapped__() is expected
