"""The one place where tests reach into private attributes, so that a refactoring has one file to follow."""

_CONSTANTS = {
    "aesthetic_scores": "impasto.families.sd.architecture._SCORES",
    "elements_converted_at_once": "impasto.tensors.files.tensor_file._CONVERTED_AT_ONCE",
    "kontext_sizes": "impasto.families.flux.flux1._KONTEXT_SIZES",
    "merged_band": "impasto.backends.cuda.merging._MERGED_BAND",
    "opencl_piece_bytes": "impasto.backends.opencl.packing._PIECE_BYTES",
    "op_timing_seconds": "impasto.reports.op_times._SECONDS",
    "packing_band": "impasto.backends.cuda.packing._BAND",
    "tile_margin": "impasto.pipeline.images.upscale._MARGIN",
    "tile_overlap": "impasto.pipeline.images.upscale._OVERLAP",
    "types_read_in_batches": "impasto.tensors.files.batched_read._PLAIN_TYPES",
    "upload_batch_bytes": "impasto.backends.cuda.uploading._BATCH_BYTES",
    "upload_piece_bytes": "impasto.backends.cuda.uploading._PIECE_BYTES",
    "upload_ring_bytes": "impasto.backends.cuda.uploading.RING_BYTES",
}


def set_constants(monkeypatch, **values):
    """Give private constants other values for one test."""
    for name, value in values.items():
        monkeypatch.setattr(_CONSTANTS[name], value)


def bound_calls_paired(adapter):
    """For each UNet program that a host's adapter has bound, whether it shares work between the halves of its rows."""
    return [key.paired for key in adapter._ports]


def comfyui_adapter(unet):
    """The adapter that runs this UNet of ComfyUI's."""
    from impasto.hosts.comfyui import _unet_takeovers  # the module needs ComfyUI, or an imitation of it

    return _unet_takeovers[unet].adapter


def forge_adapter(hook, model):
    """The adapter that runs the UNet of this model of Forge's."""
    return hook._unet_takeovers[model].adapter


def encoding_to(latent):
    """A context in which every picture encodes to this latent: [height, width, 4], times the model's latent scale."""
    from unittest import mock

    return mock.patch("impasto.pipeline.images.autoencoder.Autoencoder.encode", return_value=latent)


def idle_program(backend, plan, weights):
    """A program of the cuda back end whose routines only fill the arena with zeros."""
    from impasto.backends.cuda.program import CudaProgram

    program = CudaProgram(plan, weights, backend._arena, backend.card, backend._feeder, {})
    program.run = lambda routine: backend._arena.zero_()
    return program


def packed_places(weights):
    """Where a weight store has put each unit, in the order of packing."""
    return list(weights._places.values())


def has_nvidia_driver():
    from impasto.pipeline import devices

    return devices._has_nvidia_driver()


def hide_cpu_extension(monkeypatch):
    """Make it look as if the CPU kernels had not been built."""
    monkeypatch.setattr("impasto.backends.cpu.extension._failure", ModuleNotFoundError())


def setup_of(owner):
    """The ModelOnDevice of a pipeline or of a host's adapter."""
    return owner._setup


def executor_of(owner):
    """The executor of a pipeline or of an upscaler."""
    return owner._executor


def bound_stages(owner):
    return list(owner._executor._programs)


def loaded_weights(owner):
    return list(owner._executor._weights.values())


def let_results_overtake_donors(monkeypatch):
    """Make the bands pass lay a result over its input with no gap between them."""
    monkeypatch.setattr("impasto.graph.passes.bands._lead", lambda *given: 0)


def spoil_arena(backend):
    """Fill a CPU back end's arena with NaN."""
    backend._arena[:] = 0xFF


def pretend_hardware(monkeypatch, pci_devices, *, has_nvidia_driver):
    from impasto.pipeline import devices

    monkeypatch.setattr(devices, "_PCI_DEVICES", pci_devices)
    monkeypatch.setattr(devices, "_has_nvidia_driver", lambda: has_nvidia_driver)


def hide_cuda(monkeypatch):
    monkeypatch.setattr("impasto.pipeline.devices._has_cuda", lambda: False)


def recorded_encodings(monkeypatch):
    """A list that grows with each run of a text encoder."""
    from impasto.pipeline import prompting

    encoded, real = [], prompting._encode
    monkeypatch.setattr(prompting, "_encode", lambda *given: encoded.append(given[-1]) or real(*given))
    return encoded


def cuda_kernels(backend, op, precision):
    """The kernels that a cuda back end has for an op, by name."""
    return backend._kernels(op, precision)


def load_cuda_modules_with(monkeypatch, loader):
    monkeypatch.setattr("impasto.backends.cuda.modules._loaded", loader)


def leave_products_to_torch(monkeypatch):
    monkeypatch.setattr("impasto.backends.cuda.dispatch._products", lambda *arguments: [])


def replace_reference_products(monkeypatch, product):
    monkeypatch.setattr("impasto.backends.reference.kernels._product", product)


def round_products_of_any_size(monkeypatch):
    monkeypatch.setattr("impasto.graph.passes.eight_bits._LEAST_WEIGHTS", 0)
    monkeypatch.setattr("impasto.graph.passes.eight_bits._LEAST_OUTPUTS", 0)


def round_products_from(monkeypatch, weights):
    """Sets the size from which a layer that widens nothing is rounded."""
    monkeypatch.setattr("impasto.graph.passes.eight_bits._LEAST_WEIGHTS", weights)


def offer_only(monkeypatch, products):
    """Has `products(op, precision, card)` give a card's kernels for linear layers and convolutions."""
    monkeypatch.setattr("impasto.backends.cuda.dispatch._products", products)


def hide_triton_kernels(monkeypatch):
    monkeypatch.setattr("impasto.backends.cuda.dispatch._triton", lambda *arguments: [])


def workspace_of(runner):
    """The workspace that a TensorRT runner has allocated for itself, or None."""
    return runner._workspace


def fresh_survey():
    """The OpenCL drivers as they are now. `survey` remembers its first answer."""
    from impasto.backends.opencl import discovery

    return discovery._survey_drivers.__wrapped__()


def forbid_opencl_compiling(monkeypatch):
    monkeypatch.setattr("impasto.backends.opencl.context.Context._compile", None)


def load_binary(context, path):
    """The OpenCL program in a cached binary, or None if the context refuses it."""
    return context._load(path)


def forget_programs(context):
    """Make an OpenCL context build its programs again."""
    context._programs.clear()


def cuda_arena(backend):
    return backend._arena


def pinned_weights_bytes(backend):
    """What a cuda back end holds of streamed weights on the host."""
    return backend._pinned.nbytes
