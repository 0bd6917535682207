"""The user's classes that pickles.tar.xz names, and the script that wrote that archive.

Each object is stored by `pickle` and by `torch.save`, both before and after it was first called.
"""

import copy
import functools
import io
import pickle
import sys
import tarfile

import torch
import torch.nn.functional as F

import torch_triton_ffi as tff

import training_ops
from training_calls import BUILT_IN_CALLS, CALLS, Call, labels, leaf, plain

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3")


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return training_ops.scaled(x, 3.0)

    @staticmethod
    def backward(ctx, grad):
        return training_ops.scaled(grad, 3.0)


class Scaler:
    def triple(self, x):
        return training_ops.scaled(x, 3.0)

    @staticmethod
    @tff.launcher
    def decorated_triple(x):
        return training_ops.scaled(x, 3.0)


class Holder(torch.nn.Module):
    """A user's module with an op and a launcher as attributes."""

    def __init__(self):
        super().__init__()
        self.op, self.launcher = tff.softmax, tff.launcher(Triple)

    def forward(self, x):
        return self.launcher(self.op(x))


def reads_data(x):
    return training_ops.scaled(x, x.max().item())


def functions():
    """Each op or launcher by name, with a call of it."""
    triple = Call("", lambda: (plain(),), lambda x: x * 3)
    triple_with_gradient = Call("", lambda: (leaf(),), lambda x: x * 3)
    with_factor = Call("", lambda: (plain(), 3.0), torch.mul)
    partial = functools.partial(training_ops.scaled, factor=3.0)
    public = [call for call in BUILT_IN_CALLS if not call.function.startswith("_")]
    return {call.function: (getattr(tff, call.function), call) for call in public} | {
        "user_op": (training_ops.scale, CALLS["a formula"]),
        "class_op": (training_ops.Gate, CALLS["both gradients"]),
        "decorated_launcher": (training_ops.containers, CALLS["containers"]),
        "decorated_class_launcher": (training_ops.Product, CALLS["a class's launcher"]),
        "decorated_method_launcher": (Scaler.decorated_triple, triple),
        "function_launcher": (tff.launcher(training_ops.scaled), with_factor),
        "strict_launcher": (tff.launcher(training_ops.scaled, strict=True), with_factor),
        "method_launcher": (tff.launcher(Scaler().triple), triple),
        "partial_launcher": (tff.launcher(partial), triple),
        "class_launcher": (tff.launcher(Triple), triple_with_gradient),
        "apply_launcher": (tff.launcher(Triple.apply), triple_with_gradient),
    }


def _mlp_reference(activation):
    return lambda m, x: m.down_proj(activation(m.gate_proj(x)) * m.up_proj(x))


def _patched(module):
    tff.patch(module)
    return module


def _rms_norm(module, x):
    return F.rms_norm(x, (12,), module.weight, 1e-3)


def _layer_norm(module, x):
    return F.layer_norm(x, (12,), module.weight, module.bias, 1e-3)


# For each module: what makes it, its reference given the module, and the op that it must call.
MODULES = {
    "RMSNorm": (lambda: tff.nn.RMSNorm(12, 1e-3), _rms_norm, "rms_norm"),
    "LayerNorm": (lambda: tff.nn.LayerNorm(12, 1e-3), _layer_norm, "layer_norm"),
    "Softmax": (lambda: tff.nn.Softmax(0), lambda m, x: x.softmax(0), "softmax"),
    "CrossEntropyLoss": (
        lambda: tff.nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.1),
        lambda m, x, target: F.cross_entropy(x, target, reduction="sum", label_smoothing=0.1),
        "cross_entropy",
    ),
    "GatedMLP": (lambda: tff.nn.GatedMLP(12, 12), _mlp_reference(F.silu), "_gated_linear"),
    "GatedMLP_with_bias": (
        lambda: tff.nn.GatedMLP(12, 12, "gelu_tanh", bias=True),
        _mlp_reference(functools.partial(F.gelu, approximate="tanh")),
        "geglu",
    ),
    "patched_RMSNorm": (lambda: _patched(torch.nn.RMSNorm(12, 1e-3)), _rms_norm, "rms_norm"),
    "patched_LayerNorm": (
        lambda: _patched(torch.nn.LayerNorm(12, 1e-3)),
        _layer_norm,
        "layer_norm",
    ),
    "Holder": (Holder, lambda m, x: x.softmax(-1) * 3, "softmax"),
}


def arguments_for(name):
    return (leaf(), labels()) if name == "CrossEntropyLoss" else (leaf(),)


def _small_model(family):
    import transformers

    config = getattr(transformers, "Gemma3TextConfig" if family == "Gemma3" else f"{family}Config")
    sizes = {"vocab_size": 160, "hidden_size": 8, "intermediate_size": 12, "head_dim": 8}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    model_class = getattr(transformers, f"{family}ForCausalLM")
    return model_class(config(**sizes, **counts, initializer_range=0.1))


def _without_stock_state(patched, stock):
    """The patched modules by name, each with only the attributes that its unpatched twin lacks."""
    modules = {}
    for (name, module), twin in zip(patched.named_modules(), stock.modules(), strict=True):
        if type(module) is not type(twin):
            modules[name] = object.__new__(type(module))
            vars(modules[name]).update(i for i in vars(module).items() if i[0] not in vars(twin))
    return modules


def _backward(results):
    results = torch.utils._pytree.tree_leaves(results)
    if losses := [r.sum() for r in results if torch.is_tensor(r) and r.requires_grad]:
        sum(losses).backward()


def _objects():
    """Each object to store, with its name, at the moment when it is to be stored."""
    from torch_triton_ffi.patching import causal_lm

    for name, (function, call) in functions().items():
        yield f"new/{name}", function
        for _ in range(2):
            _backward(function(*call.arguments(), **call.keywords))
        yield f"called/{name}", function
    for name, (make, _, _) in MODULES.items():
        module = make()
        for parameter in module.parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        yield f"new/{name}", module
        for _ in range(2):
            _backward(module(*arguments_for(name)))
        yield f"called/{name}", module

    causal_lm._is_worth_deferring = lambda *sizes: True  # so that a tiny batch takes the fused loss
    ids = torch.randint(3, 160, (2, 9))
    for family in FAMILIES:
        for option, defers in (("fused", True), ("unfused", False)):
            stock = _small_model(family)
            patched = copy.deepcopy(stock)
            report = tff.patch(patched, defer_logits=defers)
            for moment in ("new", "called"):
                yield f"{moment}/{family}_{option}", _without_stock_state(patched, stock)
                if family == "Llama" and defers:
                    yield f"{moment}/whole_stock", stock
                    yield f"{moment}/whole_patched", patched
                for model in (stock, patched):
                    model(input_ids=ids, labels=ids).loss.backward()

    yield "report", report
    yield "loss_function", patched.loss_function
    yield "stats", tff.stats(training_ops.containers)
    yield "applies", [training_ops.Gate.apply, training_ops.Product.apply]
    yield "strict_reads_data", tff.launcher(reads_data, strict=True)


def write(path):
    torch.manual_seed(0)
    with tarfile.open(path, "w:xz") as archive:
        for name, value in _objects():
            for suffix, dump in (("pickle", pickle.dump), ("pt", torch.save)):
                dump(value, data := io.BytesIO())
                member = tarfile.TarInfo(f"{name}.{suffix}")
                member.size = data.tell()
                archive.addfile(member, io.BytesIO(data.getvalue()))


if __name__ == "__main__":
    # Pickles name the classes above by their module, which must not be `__main__`.
    import pickled_objects

    pickled_objects.write(sys.argv[1])
