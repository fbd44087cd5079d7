"""ONNX Runtime and OpenVINO as a user would set them up by hand, with no checks around them."""

import functools
import os
import sys
from pathlib import Path

import torch

ENGINES = ("onnxruntime", "openvino")
INT8 = "onnxruntime_int8"


def export(module, inputs, dynamic_shapes, path):
    with torch.no_grad():
        torch.onnx.export(module, (), path, kwargs=inputs, dynamic_shapes=dynamic_shapes, dynamo=True, verbose=False)


def load(engine, path):
    """A function from a list of tensors to the list of outputs."""
    threads = torch.get_num_threads()
    if engine.startswith("onnxruntime"):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        if engine == INT8:
            from onnxruntime.quantization import quantize_dynamic

            source, path = path, f"{path}.int8"
            if not Path(path).exists():
                quantize_dynamic(source, path, per_channel=True, extra_options={"DefaultTensorType": 1})
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Otherwise its idle threads slow down whatever is timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(path, options)
        names = [value.name for value in session.get_inputs()]
        return lambda tensors: _tensors(session.run(None, dict(zip(names, _arrays(tensors), strict=True))))
    # Its converter sends telemetry when it is imported.
    sys.modules.setdefault("openvino.tools.ovc", None)
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    return lambda tensors: _tensors(compiled(_arrays(tensors)).values())


def _arrays(tensors):
    return [tensor.contiguous().numpy() for tensor in tensors]


def _tensors(arrays):
    return list(map(torch.from_numpy, arrays))


def _flat(cache):
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _cache(tensors):
    import transformers

    cache = transformers.DynamicCache()
    cache.layers = [transformers.cache_utils.DynamicLayer() for _ in tensors[::2]]
    _store(cache, tensors)
    return cache


def _store(cache, tensors):
    for layer, keys, values in zip(cache.layers, tensors[::2], tensors[1::2], strict=True):
        layer.keys, layer.values, layer.is_initialized = keys, values, True


class _DecoderStep(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, positions, past):
        cache = _cache(past)
        output = self.model(ids, attention_mask=mask, position_ids=positions, cache=cache, logits_to_keep=1)
        return output.logits, *_flat(cache)


class _EncoderDecoderStep(_DecoderStep):
    def forward(self, ids, encoded, past, cross):
        import transformers

        cache = transformers.EncoderDecoderCache(_cache(past), _cache(cross))
        output = self.model(decoder_input_ids=ids, encoder_outputs=(encoded,), cache=cache)
        return output.logits, *_flat(cache.self_attention_cache)


def replace_decoding(model, engine, folder):
    """The model keeps its `generate`, with the cache as plain tensors."""
    replace = _encoder_decoder_forward if model.config.is_encoder_decoder else _decoder_forward
    with torch.no_grad():
        model.forward = functools.wraps(model.forward)(replace(model, engine, folder))


def _exported(module, inputs, engine, path):
    def axes(tensor):
        return dict.fromkeys((0, 2) if tensor.dim() == 4 else (0, 1), torch.export.Dim.AUTO)

    if not path.exists():
        export(module, inputs, torch.utils._pytree.tree_map(axes, inputs), path)
    return load(engine, path)


def _decoder_forward(model, engine, folder):
    from transformers.modeling_outputs import CausalLMOutputWithPast

    ids = torch.ones(2, 8, dtype=torch.int64)
    past = _flat(model(ids[:, :5]).cache)
    example = {"ids": ids[:, :3].clone(), "mask": ids, "positions": ids[:, :3].clone(), "past": past}
    run = _exported(_DecoderStep(model), example, engine, folder / "step.onnx")

    def forward(input_ids, cache, position_ids, attention_mask=None, **_):
        batch, known = len(input_ids), cache.get_seq_length()
        earlier = _flat(cache) if known else [torch.zeros(batch, one.shape[1], 0, one.shape[3]) for one in past]
        if attention_mask is None:
            attention_mask = torch.ones(batch, known + input_ids.shape[1], dtype=torch.int64)
        logits, *tensors = run([input_ids, attention_mask, position_ids, *earlier])
        _store(cache, tensors)
        return CausalLMOutputWithPast(logits=logits, cache=cache)

    return forward


def _encoder_decoder_forward(model, engine, folder):
    """For inputs without padding. The first step, which fills the cache, stays eager."""
    from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

    eager, encoder, name = model.forward, model.get_encoder(), model.main_input_name
    ids = torch.ones(2, 5, dtype=torch.int64)
    source = torch.ones(2, 9, dtype=torch.int64) if name == "input_ids" else torch.ones(2, 80, 3000)
    first = model(**{name: source}, decoder_input_ids=ids)
    past, cross = _flat(first.cache.self_attention_cache), _flat(first.cache.cross_attention_cache)
    example = {"ids": ids[:, :3].clone(), "encoded": first.encoder_last_hidden_state, "past": past, "cross": cross}
    run = _exported(_EncoderDecoderStep(model), example, engine, folder / "step.onnx")
    encode = _exported(encoder, {name: source}, engine, folder / "encoder.onnx")

    @functools.wraps(encoder.forward)
    def encoder_forward(**kwargs):
        return BaseModelOutput(encode([kwargs[name]])[0])

    def forward(**kwargs):
        cache = kwargs["cache"]
        if not cache.get_seq_length():
            return eager(**kwargs)
        earlier = [*_flat(cache.self_attention_cache), *_flat(cache.cross_attention_cache)]
        logits, *tensors = run([kwargs["decoder_input_ids"], kwargs["encoder_outputs"][0], *earlier])
        _store(cache.self_attention_cache, tensors)
        return Seq2SeqLMOutput(logits=logits, cache=cache)

    encoder.forward = encoder_forward
    return forward
